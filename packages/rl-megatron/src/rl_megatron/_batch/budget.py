"""How many tokens a micro-batch holds, unless `layout.max_tokens` says."""

import math

from rl_megatron._config import Layout
from rl_megatron._families.spec import ModelSpec

_STATE_BYTES = 16  # of a parameter: itself, its gradient and Adam's two
_SHARE_OF_STATE = 1 / 6
_NEGLIGIBLE_BYTES = 256 << 20
_LEAST_TOKENS = 512  # with fewer, products wait for their weights
# A trainer that takes one sample at a time keeps about three times as much of a token as we do.
_LONGEST_SAMPLES = 3


def micro_batch_tokens(
    spec: ModelSpec, layout: Layout, dtype: str, longest_sample: int, *, on_cpu: bool
) -> int:
    """The tokens for each device.

    The cuts change the default mode's rounding. So this depends on the model, the settings and the
    samples, and never on how much memory is free.
    """
    # A GPU needs long products to be busy, and so does an expert, which gets few of the tokens.
    if layout.max_tokens or layout.recompute or spec.experts or not on_cpu:
        return layout.token_limit
    room = max(_SHARE_OF_STATE * state_bytes(spec), _NEGLIGIBLE_BYTES)
    fitting = int(room / max(1, token_bytes(spec, dtype)))
    # Answers to a long prompt must still meet, or each would compute it again.
    sharing = _LONGEST_SAMPLES * longest_sample // layout.cp
    return min(max(fitting, sharing, _LEAST_TOKENS), layout.token_limit)


def state_bytes(spec: ModelSpec) -> int:
    """What the whole model takes, with its gradient and its optimizer, if it is trained in full."""
    return _STATE_BYTES * sum(math.prod(weight.shape) for weight in spec.tensors)


def token_bytes(spec: ModelSpec, dtype: str) -> int:
    """What the whole model keeps of a token for the backward pass."""
    numbers = sum(layer.activations(1) for layer in (spec.model.input, *spec.model.layers))
    return numbers * (2 if dtype == "bfloat16" else 4)
