"""Sends the output layer's gradients to autograd, to `main_grad` or to the caller."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._group import sum_over, tree_sum_over
from ._head_settings import HeadSettings
from ._memory import allocate
from ._products import multiply


class HeadGrads:
    """Where one pass puts its gradients."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        settings: HeadSettings,
        main_grad: Tensor | None,
        for_hidden: bool,
        for_weight: bool,
    ) -> None:
        self.settings, self.dtype = settings, weight.dtype
        self.hidden: Tensor | None = None  # this rank's part of the sum
        self.weight: Tensor | None = None  # for autograd
        self.main_grad: Tensor | None = None
        self.take_term: Callable[[int, Tensor], object] | None = None
        if for_hidden:
            self.hidden = allocate(tuple(hidden.shape), torch.float32, weight.device)
        if not for_weight:
            return
        if self.settings.order is not None and self.settings.order.add_weight_grad is not None:
            self.take_term = self.settings.order.add_weight_grad
        elif main_grad is not None:
            self.main_grad = main_grad
        else:
            self.weight = allocate(tuple(weight.shape), torch.float32, weight.device).zero_()

    def add_to_weight(self, block: slice, grad_logits_t: Tensor, hidden: Tensor) -> None:
        total = self.weight if self.main_grad is None else self.main_grad.detach()
        if self.take_term is not None:
            self.take_term(block.start, multiply(grad_logits_t, hidden))
        elif total is None:
            return
        elif self.settings.order is None and total.dtype == torch.float32:
            multiply(grad_logits_t, hidden, total[block], add=True)
        elif self.settings.order is None and total.dtype == hidden.dtype:
            total[block].addmm_(grad_logits_t, hidden)
        else:
            total[block].add_(multiply(grad_logits_t, hidden))

    def for_autograd(self) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `hidden` and `weight`. The first is summed over the group here."""
        hidden, weight, settings = self.hidden, self.weight, self.settings
        if hidden is not None:
            add = sum_over if settings.order is None else tree_sum_over
            hidden = add(hidden, settings.group, scatter=settings.sequence_parallel).to(self.dtype)
        if self.main_grad is not None:
            # Megatron's hook wants a gradient when it overlaps its reduction, and adds that to
            # main_grad. Sparse zeros cost nothing, and leave a tied embedding's gradient intact.
            like = self.main_grad
            weight = torch.zeros(
                like.shape, dtype=self.dtype, device=like.device, layout=torch.sparse_coo
            )
        return hidden, None if weight is None else weight.to(self.dtype)
