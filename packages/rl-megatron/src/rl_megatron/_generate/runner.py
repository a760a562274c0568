"""One step of the engine, on the trainer's own layers and weights."""

import torch
import torch.distributed as dist
from torch import Tensor

from rl_megatron._dist import heap
from rl_megatron._generate.draws import TokenDrawer
from rl_megatron._generate.pages import PAGE
from rl_megatron._generate.recorded import RecordedSteps
from rl_megatron._generate.rows import LayerCaches, Rows, cache_shapes
from rl_megatron._generate.step import NO_DRAWS, CacheSize, Draws, EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.states import slot_bytes


def page_bytes(network: Network) -> int:
    """What a page takes on this rank."""
    shapes = cache_shapes(network).items()
    values = 2 * PAGE * sum(len(users) * heads * head_dim for (heads, head_dim), users in shapes)
    return values * network.dtype.itemsize


def state_bytes(network: Network) -> int:
    """What one sequence's recurrent state takes on this rank."""
    return slot_bytes(list(network.binding.recurrences), network.ranks.tp.size())


class ModelRunner:
    """Holds the KV cache, and the steps that have been recorded on it.

    It leaves a caller's inference mode. In that mode, and on tensors made in it, a recorder sees
    `reshape`, `to` and the like whole, as views, and a replay would leave out their copies.
    """

    @torch.inference_mode(False)
    def __init__(self, network: Network, size: CacheSize, vocab_size: int) -> None:
        self._network = network
        self._size = size
        self._addresses = _weight_addresses(network)
        self._caches = LayerCaches(network, size)
        self._recorded = RecordedSteps(network, self._caches)
        self._drawer = TokenDrawer(network, vocab_size)

    def put_aside(self) -> "ModelRunner | None":
        """Give up the memory, for the update to have. Returns this runner if it can be used again.

        A CPU can do that and keep the addresses, so its recordings stay good.
        """
        if self._network.ranks.device.type != "cpu":
            return None
        pools = [*self._recorded.pools.values(), self._drawer.pool]
        buffers = [buffer for pool in pools for buffer in pool.buffers()]
        for storage in buffers + [x.untyped_storage() for x in self._caches.tensors()]:
            heap.discard(storage)
        return self

    def fits(self, size: CacheSize) -> bool:
        """Whether it has such a cache, and the weights lie where its recordings read them."""
        return size == self._size and _weight_addresses(self._network) == self._addresses

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, step: EngineStep) -> Draws | None:
        """Compute the step. Only the last stage's ranks know what was drawn."""
        self._caches.copy_pages(step.page_copies)
        hidden = self._through_stages(step)
        if hidden is None:
            return None
        if not len(step.draw_rows):
            return NO_DRAWS
        return self._drawer.draw(self._network.arithmetic.gather_tokens(hidden), step)

    def _through_stages(self, step: EngineStep) -> Tensor | None:
        network = self._network
        ranks = network.ranks
        padded = self._recorded.rows_for(step)
        rows = padded or Rows.of(step, network, self._caches)
        pipeline = dist.get_process_group_ranks(ranks.pp)
        here = ranks.pp.rank()
        for stage in network.stages:
            if not stage.pre_process:
                dist.recv(rows.input_of(stage), pipeline[here - 1], ranks.pp)
            hidden = self._recorded.forward(padded, stage, step) if padded else rows.forward(stage)
            if stage.post_process:
                return hidden
            dist.send(hidden, pipeline[(here + 1) % len(pipeline)], ranks.pp)
        return None


def _weight_addresses(network: Network) -> list[int]:
    return [param.data_ptr() for stage in network.stages for param in stage.parameters()]
