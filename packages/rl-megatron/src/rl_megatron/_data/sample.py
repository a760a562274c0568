"""One training sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Sample:
    """A prompt, a response to it, and the response's reward.

    Attributes:
        tokens: The prompt's ids, then the response's.
        response_length: How many ids at the end are response. At least one must be prompt.
        reward: A finite number.
        group_index: Shared by the samples of one prompt.
        loss_mask: 1 for each response token to train on, else 0. `None` trains on all.
        rollout_id: Shared by samples cut from one rollout. `None` is a rollout of its own.
        rollout_log_probs: The sampler's log-probability of each response token.
        rollout_top_p_token_ids: The ids that top-p kept, for all response tokens end to end.
        rollout_top_p_token_offsets: `response_length + 1` positions in those ids: response token
            `i` was drawn from `ids[offsets[i]:offsets[i + 1]]`.
        rollout_vocab_size: The sampler drew only ids below this, so training normalises over
            them. `None` is the model's whole vocabulary.
        rollout_routed_experts: The experts that the sampler sent each token but the last to, which
            training then uses: lists or an array of shape `(tokens - 1, expert layers, top k)`,
            or base64 of its int32 values or of its `.npy` file.
        extra: What else its row brought, as JSON values. A loss can read each that is a number,
            or a list with a number for each response token.
        images: Those that the placeholder ids in `tokens` stand for, in order: each an
            `rl_envs.Image`, a path, a file's bytes or one of Pillow's images.
    """

    tokens: Sequence[int]
    response_length: int
    reward: float
    group_index: int | str
    loss_mask: Sequence[int] | None = None
    rollout_id: int | str | None = None
    rollout_log_probs: Sequence[float] | None = None
    rollout_top_p_token_ids: Sequence[int] | None = None
    rollout_top_p_token_offsets: Sequence[int] | None = None
    rollout_vocab_size: int | None = None
    rollout_routed_experts: Any = None
    extra: Mapping[str, Any] | None = None
    images: Sequence[Any] | None = None

    @property
    def trained_tokens(self) -> int:
        """How many of the response's tokens are not masked."""
        return self.response_length if self.loss_mask is None else int(sum(plain(self.loss_mask)))

    @classmethod
    def unscored(
        cls,
        tokens: Sequence[int],
        response_length: int,
        loss_mask: Sequence[int] | None = None,
        images: Sequence[Any] | None = None,
    ) -> "Sample":
        """A sample for a `Learner`, which reads no reward or group."""
        return cls(tokens, response_length, 0.0, 0, loss_mask, images=images)


def plain(value: Any) -> Any:
    """A NumPy or torch value as Python numbers and lists; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_finite(value: Any) -> bool:
    """Whether this is a number that stays finite in float32, as training holds it."""
    try:
        return isinstance(value, Real) and abs(float(value)) <= FLOAT32_MAX
    except OverflowError:
        return False


def all_finite_floats(values: Sequence[Any]) -> bool:
    """A quick test that passes the usual list without a step in Python for each entry."""
    return set(map(type, values)) <= {float} and is_finite(sum(map(abs, values)))
