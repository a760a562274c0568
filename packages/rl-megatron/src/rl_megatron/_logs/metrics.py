"""What a metric's name tells: whether it is a run's result, and which source it is of."""

import re
from collections.abc import Iterable

_OF_THE_MACHINE = ("_seconds", "_per_second", "_gib")
_OF_THE_PLAN = ("balance", "tokens_saved", "drafts_kept")
# A source's name may have slashes, and a part of its reward is `reward/NAME`.
_OF_A_SOURCE = re.compile("source/(?P<source>.+?)/(?P<metric>reward/.+|[^/]+)", re.DOTALL)


def depends_on_machine(name: str) -> bool:
    """Whether a metric is one of time, memory or the plan. Exact runs agree in all others."""
    return name in _OF_THE_PLAN or ("/" not in name and name.endswith(_OF_THE_MACHINE))


def over_sources(name: str) -> tuple[str, str]:
    """`source/maths/reward` gives `source/*/reward` and `maths`; `eval_reward/maths` likewise.

    A name without a slash gives itself, and no source.
    """
    if found := _OF_A_SOURCE.fullmatch(name):
        return f"source/*/{found['metric']}", found["source"]
    metric, _, source = name.partition("/")
    return (f"{metric}/*", source) if source else (name, "")


def sources_of(pattern: str, names: Iterable[str]) -> dict[str, str]:
    """The names that a pattern such as `source/*/reward` stands for, each with its source."""
    splits = {name: over_sources(name) for name in names}
    return {name: source for name, (own, source) in splits.items() if own == pattern}
