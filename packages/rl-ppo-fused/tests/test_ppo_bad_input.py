import math

import pytest
import torch
from torch import tensor, zeros

import rl_ppo_fused as ppo

BAD_FOR_ANY_FORM = [
    ({"targets": zeros(3).long()}, ValueError, r"targets must have shape \[2\], not \[3\]"),
    ({"targets": zeros(2, 1).long()}, ValueError, "targets must have shape"),
    ({"targets": zeros(2)}, TypeError, "targets must be torch.int64 or"),
    ({"targets": [0, 1]}, TypeError, "targets must be a tensor"),
    ({"targets": zeros(2, device="meta").long()}, ValueError, "targets is on meta"),
    ({"targets": tensor([0, 5])}, ValueError, r"targets\[1\] is 5, outside the vocabulary of 5"),
    ({"targets": tensor([-100, 0])}, ValueError, r"targets\[0\] is -100"),
    ({"targets": tensor([4, 0]), "vocab_size": 4}, ValueError, "outside the vocabulary of 4"),
    ({"vocab_size": 6}, ValueError, "hold only 5"),
    ({"vocab_size": 0}, ValueError, "vocab_size must be a positive integer"),
    ({"vocab_size": 4.0}, ValueError, "vocab_size must be a positive integer"),
    *(
        ({"temperature": t}, ValueError, "must be positive")
        for t in (0, -1, math.nan, math.inf, 1e-60)
    ),
    ({"temperature": tensor([1, 0])}, ValueError, "token 1 has 0"),
    ({"temperature": tensor([math.nan, 1])}, ValueError, "token 0 has nan"),
    ({"temperature": torch.ones(3)}, ValueError, "temperature must have shape"),
    ({"temperature": torch.ones(2, requires_grad=True)}, ValueError, "gets no gradient"),
    ({"temperature": "1"}, TypeError, "temperature must be a number"),
    ({"keep_mask": zeros(2, 5)}, TypeError, "keep_mask must be torch.bool"),
    ({"keep_mask": zeros(2, 10).bool()}, ValueError, r"keep_mask must have shape \[2, 5\]"),
    ({"keep_mask": ppo.KeptIds(tensor([5]), tensor([0, 0, 1]))}, ValueError, r"ids\[0\] is 5"),
    (
        {"keep_mask": ppo.KeptIds(tensor([1]), tensor([0, 1]))},
        ValueError,
        "offsets must have shape",
    ),
    *(
        ({"keep_mask": ppo.KeptIds(tensor([1, 2]), tensor(offsets))}, ValueError, "must run from 0")
        for offsets in ([1, 1, 2], [0, 3, 2], [0, 1, 3], [0, 1, 1])
    ),
    ({"keep_mask": ppo.KeptIds(tensor([-2]), tensor([0, 0, 1]))}, ValueError, r"ids\[0\] is -2"),
    ({"vocab_size": tensor([5, 6])}, ValueError, r"vocab_size\[1\] is 6, but must be between"),
    ({"vocab_size": tensor([5, 1])}, ValueError, r"targets\[1\] is 1, not below that token's"),
    ({"vocab_size": tensor([5])}, ValueError, "vocab_size must have shape"),
    (
        {"vocab_size": tensor([5, 3]), "keep_mask": ppo.KeptIds(tensor([4, 3]), tensor([0, 1, 2]))},
        ValueError,
        r"ids\[1\] is 3, not below its token's",
    ),
    ({"soft_cap": -1.0}, ValueError, "soft_cap must be positive"),
    ({"logit_scale": 0}, ValueError, "logit_scale must be positive"),
    ({"group": 2}, TypeError, "group must be None or a process group"),
]
BAD_FOR_THE_HEAD = [
    ({"hidden": zeros(2, 1, 3)}, ValueError, r"hidden must have shape \[tokens, width\]"),
    ({"weight": zeros(3, 5)}, ValueError, r"weight must have shape \[local_vocab, 3\]"),
    ({"weight": zeros(5, 3).bfloat16()}, TypeError, "weight must be torch.float32"),
    ({"weight": zeros(5, 3, device="meta")}, ValueError, "weight is on meta"),
    ({"bias": zeros(3)}, ValueError, r"bias must have shape \[5\]"),
    ({"order": ppo.FixedOrder([0, 2], 1, product=1)}, TypeError, "order.product must be callable"),
    ({"order": ppo.FixedOrder((), 1, product=print)}, ValueError, "order.chunks must run from 0"),
    ({"order": ppo.FixedOrder([0, 2], 1, add_weight_product=print)}, ValueError, "needs order.pro"),
    ({"tile_tokens": 0}, ValueError, "tile_tokens must be a positive integer"),
    ({"order": ppo.FixedOrder([0, 1], 1)}, ValueError, "order.chunks must run from 0"),
    ({"order": ppo.FixedOrder([0, 3, 2], 1)}, ValueError, "order.chunks must run from 0"),
    ({"order": ppo.FixedOrder([0, 2], 0)}, ValueError, "order.leaves must be a positive"),
    ({"order": ppo.FixedOrder([0, 2], 1), "tile_tokens": 1}, ValueError, "cannot be given too"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *BAD_FOR_ANY_FORM,
        ({"logits": zeros(1, 2, 5)}, ValueError, r"logits must have shape \[tokens, local_vocab\]"),
        ({"logits": zeros(2, 5).double()}, TypeError, "not torch.float64"),
        ({"logits": zeros(2, 0)}, ValueError, "the vocabulary is empty"),
    ],
)
def test_log_probs(changes, error, message):
    with pytest.raises(error, match=message):
        ppo.log_probs(**{"logits": zeros(2, 5), "targets": tensor([0, 1])} | changes)


@pytest.mark.parametrize(("changes", "error", "message"), BAD_FOR_ANY_FORM + BAD_FOR_THE_HEAD)
def test_the_head_refuses_before_it_touches_main_grad(changes, error, message):
    weight = zeros(5, 3, requires_grad=True)
    weight.main_grad = zeros(5, 3)
    arguments = {"hidden": torch.ones(2, 3), "weight": weight, "targets": tensor([0, 1])} | changes
    with pytest.raises(error, match=message):
        ppo.linear_log_probs(**arguments)
    with pytest.raises(error, match=message):
        ppo.linear_loss(**arguments, loss_fn=lambda rows, values, _: values, grad_scale=1.0)
    assert not weight.main_grad.any()


def test_a_loss_function_must_return_a_loss_per_token():
    with pytest.raises(ValueError, match=r"result of loss_fn must have shape \[2\], not \[\]"):
        ppo.linear_loss(
            zeros(2, 3), zeros(5, 3), tensor([0, 1]), lambda _, values, __: values.sum()
        )


X = zeros(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppo.ppo_loss(X[:, None], X, X), r"old_log_probs must have shape \[3, 1\]"),
        (lambda: ppo.ppo_loss(X, X, X, clip_low=-0.1), "clip_low must be at least 0"),
        (lambda: ppo.ppo_loss(X, X, X, dual_clip=1), "dual_clip must be above 1"),
        (lambda: ppo.sapo_loss(X, X, X, tau_negative=0), "tau_negative must be positive"),
        (lambda: ppo.value_loss(X, X, X, clip=math.nan), "clip must be at least 0"),
        (lambda: ppo.kl_estimate(X, X, "k4"), "one of k1, k2, k3"),
        (lambda: ppo.importance_weights(X, low=3), "high must be at least 3"),
        (lambda: ppo.importance_weights(X, mode="clip"), "one of truncate, mask"),
        (lambda: ppo.gae(X[:1], X, [2]), "lengths add up to 2, but there are 3 tokens"),
        (lambda: ppo.gae(X[:2], X, [4, -1]), "must not be negative"),
        (lambda: ppo.gae(X, X, [3]), r"rewards must have shape \[1\]"),
        (lambda: ppo.gae(X[:1], X, [3], lam=1.5), "lam must be between 0 and 1"),
        (lambda: ppo.gae(X[:1], X, [3], mask=X + 0.5), "only zeros and ones"),
        (lambda: ppo.grpo_advantages(X, "ab"), "3 rewards but 2 group labels"),
        (lambda: ppo.rloo_advantages(tensor([0, math.nan]), "aa"), "sample 1 has nan"),
    ],
)
def test_algorithms(call, message):
    with pytest.raises(ValueError, match=message):
        call()
