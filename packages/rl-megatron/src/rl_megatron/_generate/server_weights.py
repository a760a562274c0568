"""A version of the policy in the form that servers take: a folder, an adapter, or a stream."""

import math
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from pydantic import TypeAdapter
from safetensors.torch import load_file
from torch import Tensor

from rl_clients import Probe, write_weights
from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import on_first_rank, together
from rl_megatron._errors import Halt, RunError
from rl_megatron._files import remove_folder, replace_text
from rl_megatron._learner.learner import ShardedModel, network_of

Bucket = dict[str, Tensor]

_BUCKET_BYTES = 512 << 20
_OWN_FOLDER = "server-weights"
_LOST_DRAW = "lost-draw.json"
_PROBE_TEXT = (
    "A train leaves at 9:40 and covers 120 km in an hour and a half. When does it arrive, and how "
    "fast does it go? It arrives at 11:10, and it goes at 80 km an hour."
)
_PROBE_TOKENS = 48
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}


class ServersFailed(Halt):
    """No more answers can be had, but the trainer is sound, so the run can still save."""


@dataclass(frozen=True)
class StagedWeights:
    """`name` is that of its folder. Without one, it is streamed from the policy as it stands."""

    version: int
    probe: Probe
    name: str | None
    is_adapter: bool = False


_FORMAT = TypeAdapter(StagedWeights)


class ServerWeights:
    """Stages each version. All ranks make the same calls, and rank 0 has the files.

    With a lag the trainer has moved on by the time that a draw fails. So a run that stops then
    keeps that draw's weights, and the resumed run makes the draw again from them.

    Attributes:
        streams: Whether whole weights are broadcast, and get no folder.
        copies: On rank 0, the last streamed buckets on the host, for a server that restarts.
    """

    def __init__(self, config: RunConfig, policy: ShardedModel, tokenizer: Any) -> None:
        spec = network_of(policy).spec
        self._policy = policy
        self.streams = config.sampling.stream_weights
        self._tolerance = config.sampling.probe_tolerance or _TOLERANCES[config.dtype]
        self._own_folder = config.out.expanduser() / _OWN_FOLDER
        self.folder = (config.sampling.weights_folder or self._own_folder).expanduser()
        self.probe_tokens = _probe_tokens(tokenizer, spec.vocab_size, spec.context_length)
        self.copies: list[Bucket] = []
        self.lost = on_first_rank(self._tidy)
        self._staged: list[StagedWeights] = []

    def stage(self, version: int, *, as_adapter: bool) -> StagedWeights:
        """The policy's present weights."""
        if self.lost is not None and version != self.lost.version + 1:
            self.forget_lost()  # this run is not the one that stopped, or has gone on without it
        probe = self._probe()
        name = None
        if as_adapter:
            name = on_first_rank(lambda: f"version-{version}-{uuid.uuid4().hex[:8]}")
            self._policy.save_adapter(self.folder / name)
        elif not self.streams:
            name = together(lambda: self._write(version))
        self._staged.append(StagedWeights(version, probe, name, as_adapter))
        return self._staged[-1]

    def copied_buckets(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
        """The buckets to stream. Drawing them fills a new list in `copies`."""
        self.copies.clear()  # first, or the host would need room for both
        copies = self.copies = []

        def each() -> Iterator[Bucket]:
            for bucket in _buckets(weights):
                copies.append({name: tensor.cpu() for name, tensor in bucket.items()})
                yield bucket

        return each()

    def stored_buckets(self, name: str) -> list[Bucket]:
        self.copies = list(map(load_file, sorted((self.folder / name).glob("*.safetensors"))))
        return self.copies

    def remove_others(self, kept: StagedWeights | None) -> None:
        """Once the servers have `kept`, or are done with."""
        for staged in self._staged:
            if staged not in (kept, self.lost):
                self._remove(staged)
        self._staged = [staged for staged in self._staged if staged is kept]

    def keep_as_lost(self, staged: StagedWeights) -> None:
        """For a draw that has failed. The run is stopping, so a further failure is not raised."""
        if staged == self.lost:
            return
        self.forget_lost()
        self.lost = staged
        with suppress(OSError, ValueError):
            if dist.get_rank() == 0:
                name = staged.name
                name = name or write_weights(self.copies, self.folder, version=staged.version).name
                record = StagedWeights(staged.version, staged.probe, name, staged.is_adapter)
                self._own_folder.mkdir(exist_ok=True)
                replace_text(self._own_folder / _LOST_DRAW, _FORMAT.dump_json(record).decode())

    def forget_lost(self) -> None:
        lost, self.lost = self.lost, None
        if lost is not None and dist.get_rank() == 0:
            (self._own_folder / _LOST_DRAW).unlink(missing_ok=True)
            self._remove(lost)

    def _tidy(self) -> StagedWeights | None:
        """Remove what a killed run left, and return the lost draw's weights, if there are any."""
        with suppress(OSError, ValueError):
            lost = _FORMAT.validate_json((self._own_folder / _LOST_DRAW).read_bytes())
            if lost.name in {path.name for path in self.folder.glob(f"version-{lost.version}-*")}:
                for path in self._own_folder.glob("version-*"):
                    if path.name != lost.name:
                        remove_folder(path)
                return lost
        remove_folder(self._own_folder)
        return None

    def _remove(self, staged: StagedWeights) -> None:
        if staged.name is not None and dist.get_rank() == 0:
            shutil.rmtree(self.folder / staged.name, ignore_errors=True)

    def _write(self, version: int) -> str:
        weights = self._policy.weights()
        try:
            if dist.get_rank():
                return ""  # only rank 0 tells the servers where to read
            return write_weights(_buckets(weights), self.folder, version=version).name
        except OSError as error:
            raise ServersFailed(f"cannot write the servers' weights: {error}") from None
        finally:
            for _ in weights:  # every rank takes part in gathering each tensor
                pass

    def _probe(self) -> Probe:
        tokens = self.probe_tokens
        sample = Sample.unscored(tokens, len(tokens) - 1)
        log_probs = self._policy.forward([sample], temperature=1.0).tolist()
        if not all(map(math.isfinite, log_probs)):
            raise RunError("the policy's log-probabilities are not finite, so no server gets it")
        return Probe(tokens, log_probs, self._tolerance)


def _probe_tokens(tokenizer: Any, vocab_size: int, context_length: int) -> list[int]:
    """Plain text, on which rounding matters least, and a few ids from all over the vocabulary."""
    size = min(vocab_size, len(tokenizer))
    text = [token for token in tokenizer.encode(_PROBE_TEXT) if token < size][:_PROBE_TOKENS]
    return (text + [size * part // 9 for part in range(1, 9)])[: max(2, context_length // 2)]


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name] = tensor
        size = size + tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    yield bucket
