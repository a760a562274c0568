"""Runs a `transformers` model with our head in the place of its output layer.

The whole model is called, so that DDP and FSDP see the forward pass that they expect, and the
layer's weight is read while FSDP has it gathered. In place of its logits the model gets one row
of known numbers: what it makes of them shows whether it scales and caps them as we did.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.dtensor import is_dtensor

# Takes the hidden states and the keywords that describe the layer; returns one float32 tensor.
Scorer = Callable[[Tensor, dict[str, Any]], Tensor]


def run_with_head(
    model: nn.Module,
    score: Scorer,
    logit_scale: float | None,
    soft_cap: float | None,
    model_arguments: dict[str, Any],
) -> Tensor:
    """Call the model with `score` in the place of its output layer, and return that result."""
    for name in ("labels", "logits_to_keep"):
        if name in model_arguments:
            raise ValueError(f"{name} is for a model that makes logits; use mask, or rows")
    head, config = _find_head(model)
    scale = _scale_in(config) if logit_scale is None else logit_scale
    cap = getattr(config, "final_logit_softcapping", None) if soft_cap is None else soft_cap
    swap = _HeadSwap(head, score, scale, cap)
    path = next(name for name, module in model.named_modules() if module is head).split(".")
    with contextlib.ExitStack() as stack:
        if "forward" in vars(head):
            stack.callback(setattr, head, "forward", head.forward)
        else:
            stack.callback(delattr, head, "forward")
        head.forward = swap.forward  # type: ignore[method-assign,assignment]
        stack.enter_context(head.register_forward_hook(swap.give_probe))
        # Wrappers such as PEFT's call `forward` and skip the hooks, so every ancestor gets one.
        for depth in range(len(path)):
            ancestor = model.get_submodule(".".join(path[:depth]))
            stack.enter_context(ancestor.register_forward_hook(swap.give_result, prepend=True))
        output = model(**{"use_cache": False} | model_arguments)
    if swap.result is None or not swap.delivered:
        raise ValueError(
            "the model did not return the logits of its output layer; if it is compiled as a "
            "whole, compile its layers instead"
        )
    # DDP may wrap its outputs, and must then see their gradient. FSDP may round them afterwards.
    return output.logits if output.logits.dtype == torch.float32 else swap.result


class _HeadSwap:
    def __init__(self, head: nn.Linear, score: Scorer, scale: float, cap: float | None) -> None:
        self.head = head
        self.score = score
        self.scale = scale
        self.cap = cap
        self.result: Tensor | None = None
        self.delivered = False

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.head.weight
        bias = self.head.bias
        kind = hidden.device.type
        if is_dtensor(weight):
            raise ValueError(
                "the output layer's weight is still sharded in its forward pass; for tensor "
                "parallelism, give it and the decoder's output to linear_log_probs"
            )
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        layer = {"weight": weight.to(dtype), "bias": None if bias is None else bias.to(dtype)}
        layer |= {"logit_scale": self.scale, "soft_cap": self.cap}  # type: ignore[dict-item]
        self.result = self.score(hidden.to(dtype), layer)
        return self.result

    def give_probe(self, _module: nn.Module, _inputs: Any, result: Tensor) -> Tensor:
        return self._probe(result.device)

    def give_result(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """Puts the result where FSDP and DDP look for what will get a gradient."""
        if self.result is None or self.delivered or getattr(output, "logits", None) is None:
            return
        found = output.logits.float()
        expected = self._probe(found.device) * self.scale
        if self.cap is not None:
            expected = self.cap * (expected / self.cap).tanh()
        if found.shape != expected.shape or not torch.allclose(found, expected, 1e-4, 1e-4):
            raise ValueError(
                f"the model changes its logits otherwise than by logit_scale={self.scale} and "
                f"soft_cap={self.cap}; if other values of those describe it, pass them"
            )
        output.logits = self.result = self.result.clone()
        self.delivered = True

    def _probe(self, device: torch.device) -> Tensor:
        size = self.head.out_features
        return torch.linspace(-100, 100, size, dtype=torch.float32, device=device)[None, None]


def _find_head(model: nn.Module) -> tuple[nn.Linear, Any]:
    """The output layer and the text model's config, through wrappers such as DDP's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    owners: list[Any] = [x for x in model.modules() if hasattr(type(x), "get_output_embeddings")]
    head = owners[0].get_output_embeddings() if owners else None
    if head is None:
        raise TypeError(f"{type(model).__name__} is no transformers model with an output layer")
    if type(head).forward is not nn.Linear.forward:
        raise TypeError(f"the output layer must be a plain nn.Linear, not {type(head).__name__}")
    return head, owners[0].config.get_text_config()


def _scale_in(config: Any) -> float:
    """Cohere and Falcon-H1 name a factor, and Granite a divisor."""
    factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None)
    return (factor or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
