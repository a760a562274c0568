"""The recurrent layers of `transformers`, computed on a `Packing` with their own weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._packing import Packing
from .convolution.api import short_convolution
from .scan.api import gated_delta_rule, mamba2


def _convolve(layer: Any, x: Tensor, packing: Packing) -> Tensor:
    return short_convolution(x, layer.conv1d.weight[:, 0], layer.conv1d.bias, packing)


def _delta_net(layer: Any, x: Tensor, packing: Packing) -> Tensor:
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next, which has each key head's parts together
        members = layer.num_v_heads // layer.num_k_heads
        widths = [layer.head_k_dim] * 2 + [members * layer.head_v_dim] * 2
        *parts, gate = layer.in_proj_qkvz(x).unflatten(1, (layer.num_k_heads, -1)).split(widths, 2)
        qkv = torch.cat([part.flatten(1) for part in parts], 1)
        strength, step = layer.in_proj_ba(x).unflatten(1, (layer.num_k_heads, -1)).chunk(2, 2)
    else:
        qkv, gate = layer.in_proj_qkv(x), layer.in_proj_z(x)
        strength, step = layer.in_proj_b(x), layer.in_proj_a(x)
    q, k, v = _convolve(layer, qkv, packing).split([layer.key_dim] * 2 + [layer.value_dim], 1)
    out = gated_delta_rule(
        q.unflatten(1, (-1, layer.head_k_dim)),
        k.unflatten(1, (-1, layer.head_k_dim)),
        v.unflatten(1, (-1, layer.head_v_dim)),
        -layer.A_log.float().exp() * F.softplus(step.flatten(1).float() + layer.dt_bias),
        strength.flatten(1).sigmoid(),
        packing,
    )
    out = layer.norm(out.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(out.view(v.shape))


def _mamba2(layer: Any, x: Tensor, packing: Packing) -> Tensor:
    inner = layer.intermediate_size
    shared = layer.n_groups * layer.ssm_state_size
    gate, xbc, step = layer.in_proj(x).split([inner, layer.conv_dim, layer.num_heads], 1)
    values, b, c = _convolve(layer, xbc, packing).split([inner, shared, shared], 1)
    step = F.softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    out = mamba2(
        c.unflatten(1, (layer.n_groups, -1)),
        b.unflatten(1, (layer.n_groups, -1)),
        values.unflatten(1, (layer.num_heads, -1)),
        -layer.A_log.float().exp() * step,
        step,
        layer.D.expand_as(step),
        packing,
    )
    return layer.out_proj(layer.norm(out.flatten(1), gate))


# By class, since a layer with the same attributes may compute something else.
_LAYERS = {
    "Qwen3_5GatedDeltaNet": _delta_net,
    "Qwen3_5MoeGatedDeltaNet": _delta_net,
    "Qwen3NextGatedDeltaNet": _delta_net,
    "NemotronHMamba2Mixer": _mamba2,
    "GraniteMoeHybridMambaLayer": _mamba2,
}


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Those that we can compute. An older `transformers` would not pass `packing` on to them."""
    return [
        layer
        for layer in model.modules()
        if type(layer).__name__ in _LAYERS
        and layer.activation in ("silu", "swish")
        and "kwargs" in inspect.signature(type(layer).forward).parameters
    ]


def follow_packing(layer: nn.Module) -> None:
    """Make one of `recurrent_layers` use our kernels in any call that has a `packing`."""
    if getattr(layer.forward, "func", None) is not _forward:
        layer.forward = functools.partial(_forward, layer, layer.forward)


def _forward(
    layer: nn.Module,
    unpacked: Callable[..., Tensor],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if (packing := kwargs.get("packing")) is None:
        return unpacked(hidden_states, *args, **kwargs)
    return _LAYERS[type(layer).__name__](layer, hidden_states[0], packing)[None]
