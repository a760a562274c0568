"""The function that users of slime call, over this package's kernels."""

from torch import Tensor

from ._common.group import Group
from ._log_probs.api import log_probs

__all__ = ["calculate_log_probs_and_entropy"]


def calculate_log_probs_and_entropy(
    logits: Tensor,
    tokens: Tensor,
    tp_group: Group,
    with_entropy: bool = False,
    chunk_size: int = -1,
    log_prob_keep_mask: Tensor | None = None,
    with_entropy_grad: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities `[tokens, 1]`, and entropy `[tokens]` or `None`; `[0]` with no tokens.

    `chunk_size` is ignored: it bounds temporaries that these kernels do not make.
    """
    values, entropy = log_probs(
        logits, tokens, group=tp_group, keep_mask=log_prob_keep_mask, entropy=with_entropy
    )
    if entropy is not None and not with_entropy_grad:
        entropy = entropy.detach()
    return values[:, None] if len(values) else values, entropy
