"""Adding up the ranks' gradients, each weight's as soon as the backward pass has finished it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._dist.agree import from_all
from rl_megatron._errors import InputError
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.weights import Weight


class GradientReducer:
    """Every pass reduces the matrices' gradients over the replicas; `finish` reduces the rest.

    Before a further pass, each replica forgets the elements that it does not own. So the ranks'
    gradients always add up to the whole, however many passes there are. `head` is an output layer
    that is not tied, whose gradient is finished before any other.

    Exact mode's sums take more memory than a gradient. So if the optimizer is `sharded`, every
    micro-batch's product goes to its owner at once, and the other replicas keep nothing of it.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        arithmetic: Arithmetic,
        head: nn.Parameter | None,
        *,
        sharded: bool,
    ) -> None:
        ranks = arithmetic.ranks
        self._weights = weights
        self._arithmetic = arithmetic
        self._ranks = ranks
        self._sizes = _owned_sizes(weights) if sharded else {}
        self._early = {w.param: w for w in reversed(weights) if self._is_early(w)}
        self._head = head
        self._waiting: dict[nn.Parameter, Weight] = {}
        self._to_come: Counter[nn.Parameter] = Counter()
        self._most_terms = 0, 0  # of a dense matrix, and of an expert
        self._shards_sums = sharded and arithmetic.exact_chunk is not None
        # A sum that is freed or added to right after its reduction cannot be on another stream.
        on_gpu = ranks.device.type == "cuda" and self._early and not self._shards_sums
        self._stream = torch.cuda.Stream(ranks.device) if on_gpu else None
        self._misuses: list[str] = []  # by blocks, whose gradients would be wrong
        for weight in weights:
            tensor = weight.pieces[0].tensor
            if tensor.weight.kind != "table":  # the fused head's gradient may pass through autograd
                hook = functools.partial(_note_stray, self._misuses, tensor.name)
                weight.param.register_hook(hook)

    @contextlib.contextmanager
    def during_pass(self, micro_batches: Sequence[MicroBatch], *, is_first: bool) -> Iterator[None]:
        for weight in () if is_first else self._early.values():
            self._arithmetic.keep_owned(weight)
        if self._arithmetic.exact_chunk is not None:
            self._count_terms(micro_batches, is_first)
        self._waiting = dict(self._early)
        self._to_come = Counter(dict.fromkeys(self._early, len(micro_batches)))
        self._arithmetic.after_product = self._count_product
        yield
        self._reduce(list(self._waiting))
        if self._stream is not None:
            torch.cuda.current_stream(self._ranks.device).wait_stream(self._stream)
        # Only now, and on all ranks: an error within the schedule would leave other stages waiting.
        for misuses in filter(None, from_all(self._misuses)):
            raise InputError(misuses[0])

    def finish(self) -> None:
        """Leave the whole gradient in the owned part of each `main_grad`."""
        ranks = self._ranks
        arithmetic = self._arithmetic
        # The tied embedding goes last, so that stages wait for each other only once they are done.
        for weight in sorted(self._weights, key=lambda weight: weight.is_tied_across_stages):
            if weight.has_partial_gradient and ranks.tp.size() > 1:
                arithmetic.reduce(weight, ranks.tp)
            if weight.is_tied_across_stages and ranks.embedding is not None:
                arithmetic.reduce(weight, ranks.embedding)
            if weight.replicas.size() > 1 and not self._is_early(weight):
                arithmetic.reduce(weight, weight.replicas, self._sizes.get(weight.param))
            arithmetic.settle(weight)

    def _is_early(self, weight: Weight) -> bool:
        is_own_sum = not (weight.has_partial_gradient or weight.is_tied_across_stages)
        return weight.replicas.size() > 1 and is_own_sum and weight.is_matrix

    def _count_terms(self, micro_batches: Sequence[MicroBatch], is_first: bool) -> None:
        """Bound the terms in any replica's sum, so that no reduction has to ask the device."""
        ranks = self._ranks
        own = [[len(batch.chunks), len(batch.trained_bounds)] for batch in micro_batches]
        most = torch.tensor(own, device=ranks.device).clamp_(min=1)
        dist.all_reduce(most, dist.ReduceOp.MAX, ranks.replicas)
        chunks, tiles = most.sum(0).tolist()
        earlier, earlier_of_experts = (0, 0) if is_first else self._most_terms
        self._most_terms = (
            earlier * ranks.replicas.size() + chunks + tiles,  # a tied table gets both
            earlier_of_experts * ranks.expert_replicas.size() + chunks * ranks.ep.size(),
        )

    def _count_product(self, param: nn.Parameter) -> None:
        """The replicas' backward passes all come here in the same order."""
        self._to_come[param] -= 1
        if self._to_come[param] == 0:
            self._reduce([each for each in (self._head, param) if each in self._waiting])
        elif self._to_come[param] > 0 and self._shards_sums:
            self._reduce_one(self._early[param])
        elif self._to_come[param] == -1 and param in self._early:
            self._misuses.append(
                f"a block applies {self._early[param].pieces[0].name} more than once in a pass, so "
                "the replicas would add up its gradient too early. Declare a weight for each use"
            )

    def _reduce(self, params: list[Any]) -> None:
        """On CUDA this only queues the work, on a stream beside the backward pass."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._ranks.device))
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            for weight in map(self._waiting.pop, params):
                self._reduce_one(weight)

    def _reduce_one(self, weight: Weight) -> None:
        most_terms = self._most_terms[weight.sharding == "expert"]
        self._arithmetic.reduce(weight, weight.replicas, self._sizes.get(weight.param), most_terms)


def _note_stray(misuses: list[str], name: str, grad: Tensor | None) -> None:
    """Autograd's gradient of a parameter would bypass the sums over ranks and the fixed orders."""
    if grad is not None:
        misuses.append(
            f"a block gives {name} a .grad through plain torch, so it would not train properly. "
            "Use it through ops.scale, ops.shift or ops.expand, or declare it with trained=False"
        )


def _owned_sizes(weights: Sequence[Weight]) -> dict[nn.Parameter, Sequence[int]]:
    """How many of each parameter's elements each replica owns. They lie in the replicas' order."""
    sizes: dict[nn.Parameter, Sequence[int]] = {}
    for is_expert in (False, True):
        if some := [weight for weight in weights if (weight.sharding == "expert") == is_expert]:
            own = [weight.owned.stop - weight.owned.start for weight in some]
            everyone = zip(*from_all(own, some[0].replicas), strict=True)
            sizes.update(zip((weight.param for weight in some), everyone, strict=True))
    return sizes
