"""Short steps, padded to a few sizes, each of which is recorded once and then replayed."""

import functools
import weakref
from collections import Counter
from typing import Any

from torch import Tensor

from rl_megatron._dist.notices import warn_once
from rl_megatron._generate.rows import LayerCaches, PaddedRows
from rl_megatron._generate.step import EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.dispatch import fixed_dispatch_pays
from rl_megatron._model.recording import Recorded, memory_pool

# Above these many tokens, a step's kernels take so long that Python's share is small.
_MOST_TOKENS = {"cpu": 256, "cuda": 1024}
# Recording a step takes about as long as Python's share of this many plain ones.
_PLAIN_USES = 4
# Why a stage cannot be recorded, or None once a recording of it has been checked.
_OBSTACLES: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


def recorded_tokens(step: EngineStep) -> int:
    """The step's tokens, or too many to record if it has images."""
    has_images = step.media or step.positions.ndim > 1
    return max(_MOST_TOKENS.values()) + 1 if has_images else len(step.tokens)


def padded_size(tokens: int, device_type: str, tp: int) -> int | None:
    """The rows that a step of this many tokens is padded to, or None if it is not recorded."""
    if not 0 < tokens <= _MOST_TOKENS[device_type]:
        return None
    power = 1 << (tokens - 1).bit_length()
    # A CPU pays for every row beyond its vectors' 16. A GPU pays more for another graph.
    multiple = min(power, 16) if device_type == "cpu" else max(min(power, 16), power // 8)
    size = tokens + -tokens % multiple
    return size + -size % tp


class RecordedSteps:
    """The recordings over one set of caches. All ranks of a model group pad a step alike."""

    def __init__(self, network: Network, caches: LayerCaches) -> None:
        self._network = network
        self._caches = caches
        self.pools = {stage: memory_pool(network.ranks.device) for stage in network.stages}
        self._rows: dict[int, PaddedRows] = {}
        self.recordings: dict[tuple[PaddedRows, Any], Recorded] = {}
        self._uses: Counter[tuple[PaddedRows, Any]] = Counter()
        self._last: dict[Any, PaddedRows] = {}

    def rows_for(self, step: EngineStep) -> PaddedRows | None:
        """The fixed rows, filled with this step, if it is of a kind that is recorded."""
        ranks = self._network.ranks
        # Ranks that trade tokens for their experts must all pad to one size, or none may.
        tokens = max(recorded_tokens(step), step.peer_tokens)
        if (size := padded_size(tokens, ranks.device.type, ranks.tp.size())) is None:
            return None
        if size not in self._rows:
            spec = self._network.spec
            itemsize = self._network.dtype.itemsize
            trades_tokens = ranks.ep.size() > 1 and spec.experts
            if trades_tokens and not fixed_dispatch_pays(size, spec, ranks, itemsize):
                return None
            self._rows[size] = PaddedRows(size, self._network, self._caches)
        self._rows[size].refill(step)
        return self._rows[size]

    def forward(self, rows: PaddedRows, stage: Any, step: EngineStep) -> Tensor:
        """`rows.forward(stage)`. The next step may overwrite the result."""
        if _OBSTACLES.get(stage) is not None:
            return rows.forward(stage)
        is_due = self._is_due(rows, stage)
        if (recorded := self.recordings.get((rows, stage))) is None:
            function = functools.partial(rows.forward, stage)
            recorded = Recorded(function, self._network.ranks.device, self.pools[stage])
            self.recordings[rows, stage] = recorded
            return recorded()
        if recorded.replay is None and not is_due:
            return rows.forward(stage)
        hidden = recorded()
        if stage not in _OBSTACLES:
            hidden = hidden.clone()
            rows.refill_with_padding()
            _OBSTACLES[stage] = None if recorded.check() else recorded.obstacle
            rows.refill(step)  # for this rank's other stages
        if obstacle := recorded.obstacle or _OBSTACLES[stage]:
            _OBSTACLES[stage] = obstacle
            warn_once(
                "sampling is slower: steps cannot be recorded, as the model uses %s", obstacle
            )
        return hidden

    def _is_due(self, rows: PaddedRows, stage: Any) -> bool:
        """Count a use. A size that comes twice in a row is that of decoding, and will come again.

        It follows from the sizes alone, so all ranks that exchange something record together.
        """
        self._uses[rows, stage] += 1
        last = self._last.get(stage)
        self._last[stage] = rows
        return last is rows or self._uses[rows, stage] > _PLAIN_USES
