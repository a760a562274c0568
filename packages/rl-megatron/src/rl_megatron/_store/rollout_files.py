"""`save_rollouts`: each step's samples, as a file that `step` reads."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch.distributed as dist

from rl_megatron._batch.fetching import fetched
from rl_megatron._data.rank_local import ROUTING
from rl_megatron._data.routing import routing_text
from rl_megatron._data.sample import Sample, plain
from rl_megatron._dist.agree import together
from rl_megatron._files import ledger, replace_text, writing
from rl_megatron._store.folder import rollouts_name
from rl_megatron._store.images import original_paths, save_originals

_AT_ONCE = 64  # samples whose large fields rank 0 holds


def save_rollouts(out: Path, step: int, samples: Sequence[Sample]) -> None:
    """All ranks call it, and rank 0 writes.

    Files of later steps go: they are from before a resume cut the run back to here.
    """
    save_originals(out, samples)
    name = rollouts_name(step)
    lines = _lines(samples)

    def write() -> None:
        try:
            if dist.get_rank() == 0:
                _make_room(out, name)
                replace_text(out / name, lines)
        finally:
            for _ in lines:  # the other ranks need this one, whatever it could write
                pass

    together(write)


def _make_room(out: Path, name: str) -> None:
    entries = ledger.read_ledger(out).get("run", {})
    with writing(out / name):
        (out / name).parent.mkdir(exist_ok=True)
        for other in entries:
            if other > name and Path(other).parent == Path(name).parent:
                (out / other).unlink(missing_ok=True)
        if name not in entries and (out / name).exists():
            ledger.move_aside(out / name)
    ledger.claim(out, "run", {name: None})


def _lines(samples: Sequence[Sample]) -> Iterator[str]:
    for start in range(0, len(samples), _AT_ONCE):
        some = list(samples[start : start + _AT_ONCE])
        wanted = range(0 if dist.get_rank() else len(some))
        yield from map(_line, fetched(some, wanted)[: len(wanted)])


def _line(sample: Sample) -> str:
    fields = {name: plain(value) for name, value in vars(sample).items() if name != ROUTING}
    fields["images"] = original_paths(sample)
    if sample.loss_mask is not None:
        fields["loss_mask"] = list(map(int, fields["loss_mask"]))
    if sample.rollout_routed_experts is not None:
        fields[ROUTING] = routing_text(sample.rollout_routed_experts)
    return json.dumps({k: v for k, v in fields.items() if v is not None}) + "\n"
