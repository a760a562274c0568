"""The frequencies of rotary embedding."""

from typing import Any, NamedTuple

from rl_megatron._config import portable
from rl_megatron._errors import InputError

_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


class Rotary(NamedTuple):
    """Declares a rotary embedding, for `Ops.rotate`. Equal ones share their angles.

    Attributes:
        frequencies: One for each pair of channels. A head's remaining channels do not turn.
        scale: Of the cosines and sines.
        original_length: The context that a scaled table was stretched from.
        max_length: Where the table stops being right.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    original_length: int | None = None
    max_length: int | None = None

    @classmethod
    def from_config(
        cls, config: Any, head_dim: int, *, layer_type: str | None = None, partial: bool = False
    ) -> "Rotary":
        """The table of a `transformers` config.

        Args:
            layer_type: Which one, if the config has one for each of its `layer_types`.
            partial: Whether the model honours `partial_rotary_factor`. Llama ignores it.
        """
        import torch
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = getattr(config, "rope_parameters", None) or {}
        if layer_type not in rope:
            layer_type = None
        rope = rope if layer_type is None else rope[layer_type] or {}
        if (kind := rope.get("rope_type")) not in _TYPES:
            raise InputError(f"rope_type = {kind} is not supported; these are: {', '.join(_TYPES)}")
        width = int(head_dim * rope.get("partial_rotary_factor", 1)) if partial else head_dim
        theta = rope["rope_theta"]
        with _portable_powers():
            if kind == "default":
                exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
                frequencies, scale = 1.0 / theta**exponents, 1.0
            else:
                frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        if 2 * len(frequencies) != width or not 0 < width <= head_dim:
            raise InputError(
                f"partial_rotary_factor = {rope.get('partial_rotary_factor', 1)} is not supported "
                f"with heads of {head_dim} channels"
            )
        original = None if kind == "default" else rope.get("original_max_position_embeddings")
        # Past that length longrope changes every angle, so a token's would depend on later tokens.
        limit = original if kind == "longrope" else None
        return cls(tuple(frequencies.tolist()), float(scale), original, limit)


def _portable_powers() -> Any:
    """A context in which `number ** tensor` has the same bits on any processor.

    That is the only step of `transformers`' tables which torch does not round correctly.
    """
    import torch

    class PortablePowers(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ != "__rpow__":
                return func(*args, **kwargs or {})
            exponents, base = args
            base = exponents.new_tensor(base).item()  # torch rounds it to the tensor's dtype too
            if not base > 0:
                raise InputError(f"rope_theta must be above 0, not {base}")
            return exponents.new_tensor([portable.power(base, x) for x in exponents.tolist()])

    return PortablePowers()
