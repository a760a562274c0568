"""Sends the output layer's gradients to autograd, to `main_grad` or to the caller."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._common.arguments import Settings
from .._common.group import sum_over, tree_sum_over
from .._common.memory import allocate
from .products import multiply


class HeadGrads:
    """Where one pass puts its gradients. `wanted` says which of the three inputs need one.

    Gradients are summed in float32, except that of the weight if it has only `one_term`.
    """

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor, Tensor | None],
        settings: Settings,
        wanted: Sequence[bool],
        main_grad: Tensor | None,
        one_term: bool,
    ) -> None:
        hidden, weight, bias = inputs
        order = settings.order
        for_hidden, self.for_weight, for_bias = wanted
        self.settings = settings
        self.dtype = weight.dtype
        self.one_term = one_term
        self.hidden: Tensor | None = None  # this rank's part of the sum
        self.weight: Tensor | None = None  # for autograd
        self.bias: Tensor | None = None
        self.main_grad: Tensor | None = None
        self.take_operands: Callable[[Tensor, Tensor, list[int]], object] | None = None
        if for_hidden:
            self.hidden = allocate(tuple(hidden.shape), torch.float32, weight.device)
        if for_bias and bias is not None:
            self.bias = bias.new_zeros(bias.shape, dtype=torch.float32)
        if not self.for_weight:
            return
        if order is not None and order.add_weight_product is not None:
            self.take_operands = order.add_weight_product
        elif main_grad is not None:
            self.main_grad = main_grad.detach()
        elif one_term:
            self.weight = allocate(tuple(weight.shape), weight.dtype, weight.device)
            self.weight[settings.real_columns :] = 0
        else:
            self.weight = allocate(tuple(weight.shape), torch.float32, weight.device).zero_()

    def add_to_bias(self, block: slice, grad_logits: Tensor) -> None:
        if self.bias is not None:
            self.bias[block].add_(grad_logits.sum(0, dtype=torch.float32))

    def add_to_weight(self, block: slice, grad_logits_t: Tensor, hidden: Tensor) -> None:
        """Adds the product of the last two, without a temporary where no order forbids that."""
        total = self.weight if self.main_grad is None else self.main_grad
        in_place = total if self.settings.order is None else None
        if self.one_term and self.weight is not None:
            torch.mm(grad_logits_t, hidden, out=self.weight[block])
        elif in_place is not None and in_place.dtype == torch.float32:
            multiply(grad_logits_t, hidden, in_place[block], add=True)
        elif in_place is not None and in_place.dtype == hidden.dtype:
            in_place[block].addmm_(grad_logits_t, hidden)
        elif self.for_weight:
            self.add_term(block, multiply(grad_logits_t, hidden))

    def add_term(self, block: slice, term: Tensor) -> None:
        total = self.weight if self.main_grad is None else self.main_grad
        if total is not None:
            total[block].add_(term)

    def for_autograd(self) -> tuple[Tensor | None, ...]:
        """The gradients of the three inputs. That of `hidden` is summed over the group here."""
        hidden = self.hidden
        weight = self.weight
        settings = self.settings
        if hidden is not None:
            # Each rank has only its own ids' part of it.
            add = sum_over if settings.order is None else tree_sum_over
            hidden = add(hidden, settings.group, scatter=settings.sequence_parallel)
        if self.main_grad is not None:
            # Megatron's hook wants a gradient when it overlaps its reduction, and adds that to
            # main_grad. Sparse zeros cost nothing, and leave a tied embedding's gradient intact.
            like = self.main_grad
            weight = torch.zeros(
                like.shape, dtype=self.dtype, device=like.device, layout=torch.sparse_coo
            )
        return tuple(self._rounded(x) for x in (hidden, weight, self.bias))

    def _rounded(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.dtype == self.dtype:
            return grad
        return allocate(tuple(grad.shape), self.dtype, grad.device).copy_(grad)
