"""Digests of everything that an exact update or run must repeat, and comparing them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron._run.chain import EVAL_DIGEST, STEP_DIGEST
from rl_megatron._store.folder import find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._run.trainer import Trainer

# From what a result is called to its digest or its value, earliest first.
Digests = dict[str, str]

# Logged for `diff` and `replay`. Here the tensors and the episodes are hashed themselves.
_FOR_DIFF = ("groups_digest", "sampler_digest", "weights_order_digest", STEP_DIGEST, EVAL_DIGEST)


def compare(results: Mapping[str, Callable[[], Digests]], kind: str) -> bool:
    """Print a digest for each as soon as it is made, and return whether all are the same."""
    baseline = None
    same = True
    width = max(map(len, results))
    for name, make in results.items():
        digests = make()
        baseline = baseline or digests
        differing = next((x for x in baseline | digests if digests.get(x) != baseline.get(x)), None)
        overall = hashlib.sha256(repr(digests).encode()).hexdigest()[:16]
        verdict = "" if differing is None else f"  differs first at {differing}"
        print(f"{name:{width}}  {overall}{verdict}", flush=True)
        same &= differing is None
    print(f"every {kind} gave the same bits" if same else f"the {kind}s disagree")
    return same


def digest_metrics(metrics: Mapping[str, object]) -> Digests:
    names = (name for name in metrics if not depends_on_machine(name) and name not in _FOR_DIFF)
    return {name: repr(metrics[name]) for name in names}


def digest_state(trainer: "Trainer") -> Digests:
    """The master weights and Adam's moments. All ranks call this together."""
    from rl_megatron._learner.optimizer import STATE
    from rl_megatron._run.trainer import trained_networks
    from rl_megatron._store.state import whole_state

    return _of_tensors(
        (f"{role}.{state}.{name}", tensor)
        for role, network in trained_networks(trainer).items()
        for state in STATE
        for name, tensor in whole_state(network, state)
    )


def digest_run(out: Path) -> Digests:
    """Each step's episodes and metrics, then the last checkpoint's state and the saved model."""
    from rl_megatron._store.shards import SHARD_PREFIX, open_shards

    episodes: dict[int, hashlib._Hash] = {}
    for line in _lines(out / "samples.jsonl"):
        episodes.setdefault(json.loads(line)["step"], hashlib.sha256()).update(line)
    digests = Digests()
    for metrics in map(json.loads, _lines(out / "metrics.jsonl")):
        step = metrics["step"]
        found = {"the episodes": episodes[step].hexdigest()} if step in episodes else {}
        digests |= at_step(found | digest_metrics(metrics), step)
    with open_shards(find_checkpoint(out).glob(f"{SHARD_PREFIX}*")) as stored:
        digests |= _of_tensors(stored.whole_tensors())
    for path in sorted(out.glob("hf/*.safetensors")):
        with path.open("rb") as file:
            digests[f"hf/{path.name}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def at_step(digests: Digests, step: int) -> Digests:
    return {f"{name} (step {step})": digest for name, digest in digests.items()}


def _of_tensors(tensors: "Iterable[tuple[str, Tensor]]") -> Digests:
    return {name: hashlib.sha256(x.cpu().numpy().data).hexdigest() for name, x in tensors}


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []
