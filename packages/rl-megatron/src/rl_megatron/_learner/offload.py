"""Moving a rank's networks to the host and back, for servers that use the same GPU in between."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from rl_megatron._learner.network import Network, TrainedNetwork
from rl_megatron._learner.optimizer import STATE
from rl_megatron._model.arithmetic import main_grad


@contextmanager
def networks_on_host() -> Iterator[None]:
    """Free the weights, gradients and optimizer states of every network, until the block ends.

    Megatron's buffers have many views. So each storage is emptied in place, and all of its views
    work again once it has been filled. On a CPU there is nothing to give up.
    """
    moved: list[tuple[UntypedStorage, torch.device, int, Tensor | None]] = []
    try:
        for tensor, is_needed in _tensors():
            storage = tensor.untyped_storage()
            if tensor.is_cuda and (size := storage.nbytes()):  # else it was another view's
                copy = _as_bytes(storage, tensor.device).cpu() if is_needed else None
                moved.append((storage, tensor.device, size, copy))
                storage.resize_(0)
        if moved:
            torch.cuda.empty_cache()
        yield
    finally:
        for storage, device, size, copy in moved:
            values = _as_bytes(storage.resize_(size), device)
            if copy is None:
                values.zero_()
            else:
                values.copy_(copy)


def _tensors() -> Iterator[tuple[Tensor, bool]]:
    """Each with whether its values are needed again. Those come first, as storages are shared."""
    networks = list(Network.alive)
    trained = [network for network in networks if isinstance(network, TrainedNetwork)]
    for network in networks:
        yield from ((weight.param, True) for weight in network.all_weights)
    for network in trained:
        yield from ((getattr(x, name), True) for x in network.optimizer.shards for name in STATE)
    for network in trained:
        yield from ((main_grad(weight.param), network.has_gradients) for weight in network.weights)


def _as_bytes(storage: UntypedStorage, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
