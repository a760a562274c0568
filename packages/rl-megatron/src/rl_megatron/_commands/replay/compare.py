"""The first thing in which a step that was made again differs from its log."""

from collections.abc import Iterator, Sequence

from rl_megatron._commands.diff import Divergence, in_episodes
from rl_megatron._run.chain import StepLog, first_other_tag, portable
from rl_megatron._store.ahead import PendingLog

_OF_SAMPLES = ("samples_digest", "groups_digest", "sampler_digest")
_OF_WEIGHTS = ("weights_digest", "weights_order_digest")


def first_difference(
    logged: StepLog, made: PendingLog, tensors: Sequence[str], is_drawn: bool
) -> Divergence | None:
    """In the order in which a step computes things, so that it is a cause and not an effect."""
    return next(_differences(logged, made, tensors, is_drawn), None)


def _differences(
    logged: StepLog, made: PendingLog, tensors: Sequence[str], is_drawn: bool
) -> Iterator[Divergence]:
    again = StepLog.of(made.metrics, made.rows)
    then, now = logged.results(), again.results()
    if not is_drawn:
        now.pop("response_length", None)  # a run counts it from the episodes, not their samples
    changed = [name for name in now if name in then and then[name] != now[name]]

    def of_metrics(stage: str, names: Sequence[str]) -> Iterator[Divergence]:
        return (Divergence(stage, x, (then[x], now[x])) for x in names if x in changed)

    def other_tag(kind: str) -> int | None:
        return first_other_tag(logged.tags.get(kind), made.tags[kind]) if made.tags else None

    if is_drawn and (found := in_episodes(logged.episodes, again.episodes)):
        yield found
    if (index := other_tag("samples")) is not None:
        yield Divergence(
            "the samples", f"the ids, mask, reward or log-probabilities of sample {index}", None
        )
    yield from of_metrics("the samples", _OF_SAMPLES)
    for index, rows in enumerate(zip(logged.episodes, again.episodes, strict=False)):
        one, other = map(portable, rows)
        for name in (name for name in other if name in one):
            if repr(one[name]) != repr(other[name]):  # as of NaNs
                what = f"the {name} of episode {index}"
                yield Divergence("the episodes", what, (one[name], other[name]))
    tensor = other_tag("tensors")
    in_weights = "" if tensor is None else f" (and the tensor {tensors[tensor]})"
    in_order = [name for name in made.metrics if name not in _OF_WEIGHTS]
    for found in of_metrics("the update", in_order):
        yield found._replace(what=found.what + in_weights)
    if tensor is not None:
        yield Divergence("the update", f"the tensor {tensors[tensor]}", None)
    yield from of_metrics("the update", _OF_WEIGHTS)
