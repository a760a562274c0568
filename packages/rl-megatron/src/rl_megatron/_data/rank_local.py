"""The large fields of a sample, which stay on one rank until another is to train on them.

Every rank needs every sample's tokens and reward to plan a step. Kept ids and routing are many
times as large, and only the ranks that compute the sample read them.
"""

from dataclasses import dataclass, replace
from typing import Any

from rl_megatron._data.sample import Sample

ROUTING = "rollout_routed_experts"
LARGE_FIELDS = ("rollout_top_p_token_ids", "rollout_top_p_token_offsets", ROUTING)


@dataclass(frozen=True, eq=False)
class RankLocal:
    """Stands in a `Sample` for one of `LARGE_FIELDS`. Only `rank` has the `values`."""

    rank: int
    values: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RankLocal, (self.rank,)  # so a sample that is sent leaves them behind


def kept_on_rank(rank: int, sample: Sample) -> Sample:
    """The sample, marked so that its large fields stay on this rank when it is sent."""
    given = {name: getattr(sample, name) for name in LARGE_FIELDS}
    held: dict[str, Any] = {
        name: RankLocal(rank, values) for name, values in given.items() if values is not None
    }
    return replace(sample, **held) if held else sample


def owner_rank(sample: Sample) -> int | None:
    """The rank that has the sample's large fields, unless they are in the sample itself."""
    fields = (getattr(sample, name) for name in LARGE_FIELDS)
    return next((field.rank for field in fields if isinstance(field, RankLocal)), None)


def local_values(sample: Sample) -> dict[str, Any]:
    """The large fields, on the rank that holds them."""
    fields = {name: getattr(sample, name) for name in LARGE_FIELDS}
    return {name: field.values for name, field in fields.items() if isinstance(field, RankLocal)}
