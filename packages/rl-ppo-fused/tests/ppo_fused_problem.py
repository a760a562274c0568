"""A small head, with each form of it as a function of its two inputs."""

import torch
from ppo_fused_reference import Case, assert_within, shard

from rl_ppo_fused import linear_log_probs, linear_loss, log_probs

FORMS = ("log_probs", "linear_log_probs", "linear_loss")


class Problem:
    """A small head with every option on, and its float64 loss and gradients."""

    def __init__(self, keep="dense", tokens=10, dtype=torch.float32, group=None):
        self.case, self.group = Case(tokens, 40, 37, keep, "each"), group
        hidden, weight = (
            self.case.randn(tokens, 8).to(dtype),
            (self.case.randn(40, 8) / 3).to(dtype),
        )
        exact = [x.double().requires_grad_() for x in (hidden, weight)]
        self.expected_loss = self.case.loss(self.case.oracle(exact[0] @ exact[1].T))
        self.grad_hidden, grad_weight = torch.autograd.grad(self.expected_loss, exact)
        self.grad_weight = shard(grad_weight, 0, group)
        self.inputs = hidden.requires_grad_(), shard(weight, 0, group).requires_grad_()
        self.hidden, self.weight = self.inputs
        self.options = self.case.options(group)

    def loss_of(self, form, **extra):
        case, options = self.case, self.options | extra

        def loss(hidden, weight):
            if form == "log_probs":
                return case.loss(log_probs(hidden @ weight.T, case.targets, **options))
            if form == "linear_log_probs":
                return case.loss(
                    linear_log_probs(hidden, weight, case.targets, tile_tokens=4, **options)
                )
            return linear_loss(
                hidden, weight, case.targets, case.token_losses, tile_tokens=4, **options
            ).loss

        return loss

    def check_grads(self, scale=1.0):
        assert_within(self.hidden.grad, scale * self.grad_hidden, 1e-5)
        assert_within(
            getattr(self.weight, "main_grad", self.weight.grad), scale * self.grad_weight, 1e-5
        )
