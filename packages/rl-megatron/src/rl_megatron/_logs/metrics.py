"""Which logged numbers are a run's result, and which only tell how it was computed."""

_OF_THE_MACHINE = ("_seconds", "_per_second", "_gib")
_OF_THE_PLAN = ("balance", "tokens_saved")


def depends_on_machine(name: str) -> bool:
    """Whether a metric is one of time, memory or the plan. Exact runs agree in all others."""
    return name in _OF_THE_PLAN or ("/" not in name and name.endswith(_OF_THE_MACHINE))
