"""DTensor weights, `transformers` models and `torch.compile`. They share slow imports."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from ppo_fused_draw_checks import counters
from ppo_fused_problem import FORMS, Problem
from ppo_fused_ranks import KERNELS, run_ranks
from ppo_fused_reference import Case, assert_within, oracle, row_product
from ppo_fused_value_checks import KEEPS

import rl_ppo_fused as ppo

IMPORTS = ("torch._dynamo", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama")
run_ranks = functools.partial(run_ranks, preload=KERNELS + IMPORTS, timeout=300)


def _dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    # Shards of 4, 4 and 2 rows; of 2, 2 and none; and of equal size, in a fixed order.
    order = ppo.FixedOrder([0, 2, 6], 3, product=row_product)
    for vocab, keep, extra in ((10, "dense", {}), (4, "sparse", {}), (12, None, {"order": order})):
        case = Case(6, vocab, keep=keep, heat="each", cap=3.0)
        plain = [case.randn(*shape) for shape in ((6, 5), (vocab, 5), (vocab,))]
        exact = [x.double().requires_grad_() for x in plain]
        logits = torch.nn.functional.linear(*exact)
        expected = case.loss(case.oracle(logits))
        expected.backward()
        for form, places in zip(FORMS[1:], ([None, 0, 0], [0, 0, "all"]), strict=True):
            hidden, weight, bias = inputs = [
                x.clone() if place is None
                else distribute_tensor(x, mesh, [Replicate() if place == "all" else Shard(0)])
                for x, place in zip(plain, places, strict=True)
            ]  # fmt: skip
            options = case.options() | extra | {"bias": bias.requires_grad_()}
            layer = hidden.requires_grad_(), weight.requires_grad_(), case.targets
            if form == "linear_loss":
                loss = ppo.linear_loss(*layer, case.token_losses, **options).loss
            else:
                loss = case.loss(ppo.linear_log_probs(*layer, **options))
            loss.backward()
            assert_within(loss, expected, 1e-5)
            assert weight.grad.placements == (Shard(0),)
            for x, place, wanted in zip(inputs, places, exact, strict=True):
                assert_within(x.grad if place is None else x.grad.full_tensor(), wanted.grad, 1e-5)
        for top_k in (0, 3):
            drawn = ppo.linear_draw(plain[0], weight, *counters(6), bias=bias, top_k=top_k)
            whole = ppo.draw(logits.float(), *counters(6), top_k=top_k)
            assert torch.equal(drawn.tokens, whole.tokens)
            assert_within(drawn.log_probs, whole.log_probs, 1e-5)

    hidden, targets = torch.ones(2, 6), torch.tensor([0, 1])
    weight, by_columns = (distribute_tensor(torch.ones(10, 6), mesh, [Shard(x)]) for x in (0, 1))
    for message, changes in (
        ("must be Shard.0.", {"weight": by_columns}),
        ("use model_log_probs", {"targets": targets.roll(dist.get_rank())}),
        ("outside the vocabulary of 10", {"targets": targets + 9}),
        ("weight has 10 rows", {"vocab_size": 11}),
        ("pass no other", {"group": dist.new_group([0, 1, 2])}),
        ("multiple of order.leaves", {"order": ppo.FixedOrder([0, 2], 3)}),
    ):
        with pytest.raises(ValueError, match=message):
            ppo.linear_log_probs(
                **{"hidden": hidden, "weight": weight, "targets": targets} | changes
            )


def test_a_dtensor_weight_means_tensor_parallelism():
    run_ranks(_dtensors, 3)


def _tiny(family="Llama", **options):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=51, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, initializer_range=0.5, pad_token_id=0,
        bos_token_id=1, eos_token_id=2, **options,
    )  # fmt: skip
    return getattr(transformers, f"{family}ForCausalLM")(config)


def _batch(seed):
    """Ids, an attention mask with padding on both sides, and the tokens to score."""
    ids = torch.randint(51, (2, 7), generator=torch.Generator().manual_seed(seed))
    attention = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    return ids, attention, attention.bool() & (torch.arange(7) >= 3 + seed)


def _plain_scores(model, ids, attention, mask):
    logits = model(input_ids=ids, attention_mask=attention).logits[:, :-1]
    return oracle(logits[mask[:, 1:]], ids[mask], 0.8)


def _token_losses(_, log_probs, entropy):
    return log_probs - 0.3 * entropy


def _our_loss(model, ids, attention, mask, fused):
    options = {"attention_mask": attention, "mask": mask, "temperature": 0.8, "entropy": True}
    if fused:
        return ppo.model_loss(model, ids, _token_losses, **options).loss
    return _token_losses(None, *ppo.model_log_probs(model, ids, **options)).sum()


def _families():
    ids, attention, mask = _batch(0)
    for family, options in (
        ("Llama", {}),
        ("Gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
        ("Granite", {"logits_scaling": 3.0}),
        ("Cohere", {"logit_scale": 0.3}),
        ("Phi", {}),
    ):
        model = _tiny(family, **options)
        if family == "Phi":
            torch.nn.init.normal_(model.lm_head.bias)
        expected = _plain_scores(model, ids, attention, mask)
        options = {"attention_mask": attention, "temperature": 0.8, "entropy": True}
        scores = ppo.model_log_probs(model, ids, mask=mask, **options)
        fused = ppo.model_loss(model, ids, _token_losses, mask=mask, **options)
        for found, wanted in zip((*scores, *fused[2:]), expected * 2, strict=True):
            assert_within(found[mask], wanted, 1e-5)
            assert not found[~mask].any()
        assert torch.equal(_plain_scores(model, ids, attention, mask)[0], expected[0])

    unmasked = ppo.model_log_probs(model, ids, **options).log_probs
    assert (unmasked != 0).int().tolist() == [[0, 0, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0, 0]]
    rows = torch.tensor([9, 3, 9])
    picked = ppo.model_log_probs(model, ids, rows=rows, targets=ids.flatten()[rows + 1], **options)
    assert_within(picked.log_probs, unmasked.flatten()[rows + 1], 1e-5)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        rounded = ppo.model_log_probs(model, ids, **options).log_probs
    assert 1e-4 < (rounded - unmasked).abs().max() < 0.5

    for message, changes in (
        ("otherwise than by logit_scale=2.0", {"logit_scale": 2.0}),
        ("labels is for a model", {"labels": ids}),
        ("rows must be positions", {"rows": rows + 5, "targets": rows}),
        ("either mask, or rows", {"rows": rows, "targets": rows, "mask": mask}),
    ):
        with pytest.raises(ValueError, match=message):
            ppo.model_log_probs(model, ids, **changes)
    assert model(input_ids=ids).logits.shape == (2, 7, 51)
    with pytest.raises(TypeError, match="no transformers model with an output layer"):
        ppo.model_log_probs(model.model, ids)
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(TypeError, match=r"must be a plain nn\.Linear"):
        ppo.model_log_probs(model, ids)


def test_one_call_scores_a_transformers_model():
    run_ranks(_families, 1)


def _wrapped(model, wrapping):
    from torch.distributed.fsdp import fully_shard

    if wrapping == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    ends = {"root": [], "head": [model.lm_head], "both": [model.model.embed_tokens, model.lm_head]}
    for modules in filter(None, ([*model.model.layers], ends[wrapping])):
        fully_shard(modules, reshard_after_forward=True)
    return fully_shard(model, reshard_after_forward=True)


def _data_parallel():
    cases = [("ddp", True), ("root", True), ("root", False), ("head", False), ("both", True)]
    for (wrapping, tied), fused in itertools.product(cases, (False, True)):
        plain = _tiny(tie_word_embeddings=tied)
        model = _wrapped(inner := copy.deepcopy(plain), wrapping)
        # In the second step, rank 1 has no token to score.
        for seeds in ((0, 1), (2, 9)):
            for seed in seeds:
                (_token_losses(None, *_plain_scores(plain, *_batch(seed))).sum() / 2).backward()
            _our_loss(model, *_batch(seeds[dist.get_rank()]), fused).backward()
        for ours, theirs in zip(inner.parameters(), plain.parameters(), strict=True):
            grad = ours.grad if wrapping == "ddp" else ours.grad.full_tensor()
            torch.testing.assert_close(grad, theirs.grad, atol=2e-4, rtol=1e-4)


def test_under_ddp_and_fsdp2_tied_or_not():
    run_ranks(_data_parallel, 2)


def _compiled(problem, form, fullgraph=True, **extra):
    torch.compiler.reset()
    function = problem.loss_of(form, **extra)
    loss = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)(*problem.inputs)
    loss.backward()
    assert_within(loss, problem.expected_loss, 1e-5)


def _compile_each_form():
    for form, keep in zip(FORMS, KEEPS, strict=True):
        _compiled(problem := Problem(keep), form)
        problem.check_grads()
    problem = Problem()
    problem.weight.main_grad = torch.zeros_like(problem.weight)
    _compiled(problem, "linear_log_probs", fullgraph=False)
    problem.check_grads()

    # Where a graph break is allowed, the fused loss takes it, and saves a product.
    problem, tiles = Problem(), []
    token_losses = problem.case.token_losses
    problem.case.token_losses = lambda rows, *x: tiles.append(rows) or token_losses(rows, *x)
    _compiled(problem, "linear_loss", fullgraph=False)
    problem.check_grads()
    assert len(tiles) == 3


def _compile_on_two_ranks():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    _compiled(problem := Problem(group=dist.group.WORLD), "linear_log_probs")
    problem.check_grads()

    case, mesh = Case(4, 7, cap=2.0, scale=0.5), init_device_mesh("cpu", (2,))
    exact = [case.randn(*shape).double().requires_grad_() for shape in ((4, 3), (7, 3), (7,))]
    case.loss(case.oracle(torch.nn.functional.linear(*exact))).backward()
    hidden, *layer = (x.detach().float() for x in exact)
    weight, bias = (distribute_tensor(x, mesh, [Shard(0)]).requires_grad_() for x in layer)
    compiled = torch.compile(ppo.linear_loss, backend="aot_eager", fullgraph=True)
    options = case.options() | {"bias": bias}
    compiled(hidden.requires_grad_(), weight, case.targets, case.token_losses, **options)[
        0
    ].backward()
    grads = hidden.grad, weight.grad.full_tensor(), bias.grad.full_tensor()
    for grad, wanted in zip(grads, exact, strict=True):
        assert_within(grad, wanted.grad, 1e-5)

    rank, targets = dist.get_rank(), torch.tensor([0, 6])
    message = "temperature must be positive" if rank else "rank 1 of the group has a bad argument"
    for function, inputs in (
        (ppo.log_probs, [torch.ones(2, 4)]),
        (ppo.linear_log_probs, [torch.ones(2, 3), torch.ones(4, 3)]),
    ):
        with pytest.raises(ValueError, match=message):
            torch.compile(function, backend="eager")(*inputs, targets, dist.group.WORLD, 1.0 - rank)


def _compile_with_inductor():
    """The number of tokens and the temperature change between calls."""
    for form, keep in itertools.product(FORMS, KEEPS):
        _compiled(problem := Problem(keep), form)
        problem.check_grads()
    _compiled(problem := Problem(), "log_probs", group=dist.group.WORLD, overwrite_logits=True)
    problem.check_grads()

    compiled = torch.compile(ppo.log_probs, fullgraph=True, dynamic=True)
    for tokens, temperature in ((5, 0.7), (9, 1.3)):
        case = Case(tokens, 40, entropy=False)
        logits, results = case.randn(tokens, 40).requires_grad_(), []
        for function in (compiled, ppo.log_probs):
            scores = function(logits, case.targets, temperature=temperature)
            results.append((scores.log_probs, *torch.autograd.grad(case.loss(scores), logits)))
        assert all(map(torch.equal, *results))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        compiled(logits, case.targets + 40, temperature=0.7)


@pytest.mark.parametrize(
    ("check", "ranks"),
    [
        (_compile_each_form, 1),
        (_compile_on_two_ranks, 2),
        pytest.param(_compile_with_inductor, 1, marks=pytest.mark.slow),
    ],
)
def test_torch_compile(check, ranks):
    run_ranks(check, ranks)
