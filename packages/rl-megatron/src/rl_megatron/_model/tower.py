"""A vision tower on one rank: `transformers`' layers over the network's own parameters."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_envs import Image
from rl_megatron._errors import InputError
from rl_megatron._families.blocks.tower import Tower
from rl_megatron._families.processor import Processor
from rl_megatron._model.arithmetic import Arithmetic, main_grad


class RankTower:
    """Takes one image at a time, so that an image's features never depend on the others."""

    def __init__(
        self,
        tower: Tower,
        processor: Processor,
        params: Mapping[str, nn.Parameter],
        arithmetic: Arithmetic,
    ) -> None:
        self._tower = tower
        self._processor = processor
        self._params = params
        self._arithmetic = arithmetic
        self._device = arithmetic.ranks.device

    def encode(self, image: Image) -> Tensor:
        """Its features, as `[levels, tokens, width]` on the host."""
        with torch.no_grad(), self._own_products():
            features = self._forward(image)
        if features.shape[1] != (expected := self._processor.tokens(image)):
            raise InputError(
                f"the tower makes {features.shape[1]} tokens of {image!r}, and its prompt has room "
                f"for {expected}; these settings of the processor are not supported"
            )
        return features.cpu().contiguous()

    def add_gradient(self, image: Image, gradient: Tensor) -> None:
        """Add to the weights' gradients, given that of the image's features.

        The forward pass is made again, so only one image's activations are ever held.
        """
        with torch.enable_grad():
            features = self._forward(image)
            own = dict(self._layers.named_parameters())
            found = torch.autograd.grad(
                features, list(own.values()), gradient.to(features), allow_unused=True
            )
        for name, term in zip(own, found, strict=True):
            if term is not None:
                main_grad(self._params[name]).add_(term)

    def _forward(self, image: Image) -> Tensor:
        inputs = {key: x.to(self._device) for key, x in self._processor.pixels(image).items()}
        return self._tower.encode(self._layers, inputs)

    @functools.cached_property
    def _layers(self) -> nn.Module:
        """Made on first use, once Megatron has moved the parameters into its own buffers."""
        from transformers.initialization import no_init_weights

        with no_init_weights():  # so their memory is never touched, and no random number is drawn
            layers = self._tower.build()
        # Views, which follow the optimizer's steps.
        layers.load_state_dict({k: x.detach() for k, x in self._params.items()}, assign=True)
        return layers.to(self._device).eval()

    @contextmanager
    def _own_products(self) -> Iterator[None]:
        """On a CPU, the layers take the network's products, on all threads.

        In exact mode all else runs on one thread. torch's kernels round differently at the end of
        each thread's share, and the number of threads follows the layout.
        """
        if self._device.type != "cpu":
            yield
            return
        threads = torch.get_num_threads()
        others = 1 if self._arithmetic.exact_chunk else threads
        with _threads(others), _Products(self._arithmetic, threads):
            yield


class _Products(torch.overrides.TorchFunctionMode):
    def __init__(self, arithmetic: Arithmetic, threads: int) -> None:
        super().__init__()
        self._arithmetic = arithmetic
        self._threads = threads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        with _threads(self._threads):
            out = self._arithmetic.product(x.reshape(-1, x.shape[-1]), weight.T)
        out = out if bias is None else out.add_(bias)
        return out.to(x.dtype).view(*x.shape[:-1], -1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
