"""The per-token arithmetic between the two kernels, shared by every device.

With `x` a row of logits after any soft cap, `d = (x - max x) / temperature` and `e = exp(d)`,
the forward kernel reduces some columns of each row to six float32 *partials*, `[PARTIALS, tokens]`:

    0  max x            3  max x over kept columns
    1  sum of e         4  sum of e over kept columns, with d taken from partial 3
    2  sum of e * d     5  the target's logit, or 0 if it is in other columns

Maxima start from `LOWEST`, not -inf, so columns that are all -inf give sums of 0 and no NaN.
Partials that the call has no use for may hold any finite value.

The backward kernel takes six *coefficients*, `[6, tokens]`, and writes the soft cap's slope times

    e * (level + slope * d) + [kept] * kept_level * kept_e + [target] * at_target

    0  max x    1  level    2  slope    3  max over kept    4  kept_level    5  at_target
"""

import torch
from torch import Tensor

from .. import portable
from .._common.devices import kernels_for
from .._common.rows import Rows

PARTIALS = 6
NORMALIZERS = 5
LOWEST = torch.finfo(torch.float32).min


def empty_partials(tokens: int, device: torch.device) -> Tensor:
    """The partials of no columns."""
    partials = torch.zeros(PARTIALS, tokens, dtype=torch.float32, device=device)
    partials[::3] = LOWEST
    return partials


def partials_of(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    """The device's `partials` kernel, also for an empty matrix."""
    if not logits.numel():
        return empty_partials(len(logits), logits.device).expand(parts, -1, -1)
    return kernels_for("_log_probs", logits.device).partials(logits, rows, entropy, parts)


def finish(parts: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities, entropy and normalizers from `[parts, PARTIALS, tokens]`, in part order.

    The normalizers, `[NORMALIZERS, tokens]`, are all that `coefficients` needs of the logits.
    """
    temperature = rows.temperature
    parts = parts.to(temperature.dtype)
    if len(parts) == 1:
        top, mass, moment, kept_top, kept_mass, target = parts[0]
    else:
        # Each part's sums are relative to its own maximum, so they are rescaled to the row's.
        tops = parts[:, ::3].amax(0)
        shift = (parts[:, ::3] - tops) / temperature
        factor = portable.exp(shift)
        masses = parts[:, 1::3] * factor
        moments = parts[:, 2] * factor[:, 0] + masses[:, 0] * shift[:, 0].clamp(min=LOWEST)
        terms = torch.cat([masses, moments[:, None], parts[:, 5:]], dim=1)
        # cumsum adds one part after another; sum picks an order by the number of tokens.
        mass, kept_mass, moment, target = terms.cumsum(0)[-1]
        top, kept_top = tops
    kept_top = rows.where_restricted(kept_top, top)
    kept_mass = rows.where_restricted(kept_mass, mass)

    # Rounded where Megatron's cross entropy rounds, so that most rows have its bits.
    log_kept_mass, log_mass = portable.log(torch.stack([kept_mass.float(), mass]))
    log_probs = ((target - kept_top) / temperature).float() - log_kept_mass.float()
    mean = moment / mass
    entropy = (log_mass - mean).float()
    return log_probs, entropy, torch.stack([top, mass, mean, kept_top, kept_mass]).float()


def coefficients(
    normalizers: Tensor, rows: Rows, grad_log_probs: Tensor | None, grad_entropy: Tensor | None
) -> Tensor:
    top, mass, mean, kept_top, kept_mass = normalizers
    zeros = torch.zeros_like(top)
    at_target = zeros if grad_log_probs is None else grad_log_probs * rows.scale
    kept_level = -at_target / kept_mass
    level = zeros
    slope = zeros
    if grad_entropy is not None:
        slope = -grad_entropy * rows.scale / mass
        level = -slope * mean
    # Without a mask the kept term has the same `e`, so the kernel needs one `exp` for both.
    level = rows.where_restricted(level, level + kept_level)
    return torch.stack([top, level, slope, kept_top, kept_level, at_target])
