"""How the cache's memory is shared out between pages and recurrent states."""

import torch
import torch.distributed as dist

from rl_megatron._dist.agree import from_all
from rl_megatron._errors import InputError
from rl_megatron._generate.pages import PAGE, pages_for
from rl_megatron._generate.runner import page_bytes, state_bytes
from rl_megatron._generate.step import CacheSize
from rl_megatron._learner.network import Network

_CPU_CACHE_BYTES = 2 << 30
_FEWEST_STATES = 2  # an answer's own, and the snapshot that it starts from
_STATES_AN_ANSWER = 3  # its own, and snapshots of its prompt and its last turn


def cache_size(
    network: Network, gib: float | None, max_answers: int, group: dist.ProcessGroup
) -> CacheSize:
    """The ranks' schedulers must decide alike, so all use the size that each of them can hold."""
    device = network.ranks.device
    room = _CPU_CACHE_BYTES
    if gib is not None:
        room = int(gib * 2**30)
    elif device.type == "cuda":
        torch.cuda.empty_cache()  # the update's activations
        room = torch.cuda.mem_get_info(device)[0] * 3 // 4
        if dist.get_backend() == "gloo":  # ranks share the GPU, and all see the same free memory
            room //= dist.get_world_size()
    ranks = from_all((room, max(1, page_bytes(network)), state_bytes(network)), group)
    longest = pages_for(network.spec.context_length)
    most_pages = max_answers * longest
    # States get half of the room, or all that the pages cannot use.
    fits = [max(room // 2, room - most_pages * page) // size for room, page, size in ranks if size]
    states = max(_FEWEST_STATES, min(*fits, _STATES_AN_ANSWER * max_answers)) if fits else 0
    pages = min(most_pages, *((room - states * size) // page for room, page, size in ranks))
    if gib is None and device.type == "cpu":
        return CacheSize(max(pages, longest), states)  # so the longest answer always fits
    if pages < 1:
        least = max(page + _FEWEST_STATES * size for _, page, size in ranks) / 2**30
        remedy = "raise sampling.cache_gib" if gib else "free some of the device's memory"
        raise InputError(f"the sampler's cache needs at least {least:.3g} GiB; {remedy}")
    return CacheSize(pages, states)


def longest_sequence(size: CacheSize) -> int:
    """The most tokens that a prompt and its answer may have. The last is never stored."""
    return size.pages * PAGE + 1
