"""Runs a model without a family: `transformers`' own layers, on this rank's parameters."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from rl_megatron._errors import InputError, listed
from rl_megatron._families.adapter import ADAPTER_CONFIG
from rl_megatron._families.blocks.declarations import WeightSpec
from rl_megatron._families.generic import GenericModel
from rl_megatron._families.generic_limits import FAMILY_DOCS
from rl_megatron._model import functions
from rl_megatron._model.arithmetic import main_grad
from rl_megatron._model.ops import Binding, RankOps
from rl_megatron._model.projection import Projection
from rl_megatron._model.row import Row
from rl_megatron._model.weights import Weight

_MOST_PADDING = 1.25  # a call's rows, over its real tokens


class GenericDecoder:
    """From token ids to what the output layer takes. rl-ppo-fused's head then stands in for that.

    Megatron owns the parameters, and moves them into its buffers. So `transformers`' model gets
    aliases of them, whose gradients go on to `main_grad`.
    """

    def __init__(self, model: GenericModel, binding: Binding, recompute: bool) -> None:
        self._declared = model
        self._binding = binding
        self._recompute = recompute
        self._aliases: list[tuple[nn.Parameter, nn.Parameter, bool]] = []
        self._head: dict[str, Any] = {}
        self.model: Any = None
        self.hidden = torch.empty(0)  # the output layer's input, in the model's latest call

    def load(self, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        """Fill the parameters through `transformers`, which knows how its files are laid out."""
        declared = self._declared
        device = self._binding.arithmetic.ranks.device
        folder = self._binding.spec.folder
        self.model = model = _pretrained(declared.skeleton, folder, dtype)
        output = model.get_output_embeddings()
        theirs = dict(model.named_parameters())
        # Only the aliases of trained parameters are switched on again, below.
        model.requires_grad_(False)
        for weight in weights:
            tensor = weight.pieces[0].tensor
            if not tensor.stored:  # an adapter's, or a critic's head
                continue
            alias = theirs[tensor.name]
            is_transposed = tensor.weight.is_transposed
            if not alias.isfinite().all():
                raise InputError(f"{folder}: {tensor.name} holds a value that is not finite")
            if not weight.is_borrowed:
                weight.param.data.copy_(alias.T if is_transposed else alias.view_as(weight.param))
            self._aliases.append((alias, weight.param, is_transposed))
            if weight.param.requires_grad:
                pass_on = functools.partial(_pass_gradient_on, weight.param, is_transposed)
                alias.requires_grad_().register_post_accumulate_grad_hook(pass_on)
        self.refresh()
        model.to(device)
        self._head = {"bias": output.bias} | _logit_options(model, device)
        output.forward = functools.partial(self._keep_hidden, _held_as(declared.output, dtype))
        for path, linear in declared.input.linears.items():
            own = _held_as(linear.weights[0], dtype)
            projection = self._binding.projections[linear]
            model.get_submodule(path).forward = functools.partial(self._project, projection, own)
        self._check_causal(device, dtype)
        if self._recompute:
            _recompute_layers(model)

    def refresh(self) -> None:
        """Point the aliases at the parameters, which Megatron's buffers and offloading move."""
        for alias, param, is_transposed in self._aliases:
            if alias.data_ptr() == param.data_ptr():
                continue
            # A copy only if loading has given it another dtype than the skeleton shows.
            values = param.data.to(alias.dtype)
            alias.data = values.T if is_transposed else values.view(alias.shape)

    def head_arguments(self) -> dict[str, Any]:
        """What rl-ppo-fused needs of the output layer, beside its matrix."""
        return self._head

    def forward(self, ids: Tensor, ops: RankOps) -> Tensor:
        """A packed row. Not every layer can keep samples apart, so each gets a row of its own."""
        self.refresh()
        starts = (ops.positions[: ops.row.tokens] == 0).nonzero().flatten().tolist()
        samples = ids.tensor_split(starts[1:])
        hidden: dict[int, Tensor] = {}
        for numbers in _of_like_length([len(sample) for sample in samples]):
            # Padding follows the tokens, so a causal model needs no mask for it.
            rows = self._run(pad_sequence([samples[at] for at in numbers], batch_first=True))
            hidden |= {at: row[: len(samples[at])] for at, row in zip(numbers, rows, strict=True)}
        return torch.cat([hidden[at] for at in range(len(samples))])

    def _run(self, ids: Tensor) -> Tensor:
        # A mask of ones, or `transformers` would take an id that equals the padding's for padding.
        self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        hidden, self.hidden = self.hidden, torch.empty(0)
        return hidden

    def _keep_hidden(self, dtype: torch.dtype, hidden: Tensor) -> Tensor:
        """In place of the output layer. The model's own work on its logits then costs nothing."""
        self.hidden = hidden.to(dtype)
        return hidden.new_zeros(*hidden.shape[:-1], 1)

    def _project(self, projection: Projection, dtype: torch.dtype, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        if not len(rows):  # an expert that got no token
            return x.new_zeros(*x.shape[:-1], sum(projection.widths))
        if torch.is_grad_enabled() and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # or an adapter's backward would never run
        row = Row(self._binding.arithmetic.ranks, len(rows), _no_attention)
        out = functions.apply(functions.Project, rows, projection, row)
        return out.view(*x.shape[:-1], -1).to(x.dtype)

    @torch.no_grad()
    def _check_causal(self, device: torch.device, dtype: torch.dtype) -> None:
        """An encoder also has a class for causal language modelling, and would see its targets."""
        ids = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device=device)
        one, other = self._run(ids % self._binding.spec.vocab_size).float()
        earlier, later = (one - other).view(2, -1).norm(dim=1)
        # Rounding may differ between rows, but by far less than a changed token does.
        if not earlier <= later * (0.05 if dtype != torch.float32 else 1e-4):
            raise InputError(
                f"{self._binding.spec.folder}: a token's output depends on the tokens after it, "
                "so this is no causal language model"
            )


class GenericModule(nn.Module):
    """Stands where `InputModule` would, and holds all of the decoder's parameters for Megatron."""

    scatter_to_sequence_parallel = True

    def __init__(self, model: GenericModel, binding: Binding, recompute: bool) -> None:
        super().__init__()
        self.held = nn.ParameterList(binding.bind(model.input))
        self.generic = GenericDecoder(model, binding, recompute)

    def forward(self, input_ids: Tensor, position_ids: RankOps) -> Tensor:
        return self.generic.forward(input_ids[0], position_ids).unsqueeze(1)


def _held_as(weight: WeightSpec, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if weight.is_always_float32 else dtype


def _pretrained(skeleton: Any, folder: Path, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig

    with _without_progress_bar(), tempfile.TemporaryDirectory(prefix="rl-megatron-") as links:
        # `transformers` would apply an adapter that lies there, and rename the weights under it.
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        model, found = type(skeleton).from_pretrained(
            links, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    # `transformers` would only warn, and go on with random weights or with fewer layers.
    for key, fault in ("missing_keys", "lack"), ("unexpected_keys", "have no place for"):
        if names := sorted(found[key]):
            owner = "the files" if key == "missing_keys" else "the model's layers"
            raise InputError(f"{folder}: {owner} {fault} {listed(names)}")
    model.generation_config = GenerationConfig()  # the folder's may hold penalties, or beams
    return model.eval()  # dropout is never applied


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    from transformers.utils import logging

    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


@torch.no_grad()
def _logit_options(model: Any, device: torch.device) -> dict[str, Any]:
    """How the model scales and caps its logits, measured, since configs have many names for it."""
    # The output layer is made to give known numbers. A cap leaves a tiny one as it is, which shows
    # the scale, and turns a huge one into the cap itself. The rest check both.
    tiny, huge = 2.0**-12, 2.0**40
    given = torch.tensor([tiny, huge, -60.0, -3.0, 0.5, 7.0, 90.0], device=device)
    output = model.get_output_embeddings()
    probe = given.repeat(output.out_features)[: output.out_features]
    output.forward = lambda hidden: probe.clone().expand(*hidden.shape[:-1], -1)
    ids = torch.ones(1, 1, dtype=torch.long, device=device)
    found = model(input_ids=ids, use_cache=False).logits.flatten().float()
    scale = found[0].item() / tiny
    cap = None if found[1] > scale * huge / 2 else found[1].item()
    expected = probe * scale if cap is None else cap * (probe * scale / cap).tanh()
    if found.shape != expected.shape or not torch.allclose(found, expected, 1e-4, 1e-6):
        raise InputError(
            f"{type(model).__name__} does more to its logits than scale and cap them, so it needs "
            f"a family; {FAMILY_DOCS}"
        )
    return {"logit_scale": scale, "soft_cap": cap}


def _recompute_layers(model: Any) -> None:
    """`transformers`' own switch works only in training mode, which would bring dropout too."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    def recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)

    layers = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"layout.recompute: {type(model).__name__}'s layers do not allow it")
    for layer in layers:
        layer.forward = functools.partial(recomputed, layer.forward)


def _pass_gradient_on(param: nn.Parameter, is_transposed: bool, alias: Any) -> None:
    main_grad(param).add_(alias.grad.T if is_transposed else alias.grad.view(param.shape))
    alias.grad = None


def _of_like_length(lengths: list[int]) -> Iterator[list[int]]:
    """The samples' numbers, in batches that need little padding."""
    batch: list[int] = []
    real = 0
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        if batch and lengths[batch[0]] * (len(batch) + 1) > _MOST_PADDING * (real + lengths[at]):
            yield batch
            batch = []
            real = 0
        batch.append(at)
        real += lengths[at]
    yield batch


def _no_attention(*_: Any) -> Tensor:
    raise AssertionError("a projection does not attend")
