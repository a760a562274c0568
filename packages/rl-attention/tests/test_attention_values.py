"""One rank against the float64 oracle."""

import pytest
import torch
from attention_reference import (
    MASKS,
    assert_close,
    assert_same_bits,
    bounds,
    dense,
    differentiate,
    inputs,
    oracle,
    shard,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_attention import Backend, Packing, attention, select_backend
from rl_attention._sdpa import SdpaBackend

LENGTHS = [5, 0, 1, 150, 5, 33, 1, 5, 0]
MODES = pytest.mark.parametrize("exact_chunk", [None, 32])


@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_values_and_gradients(mask, dtype, exact_chunk):
    tensors = inputs(LENGTHS, dtype=dtype)
    got = differentiate(attention, tensors, bounds(LENGTHS), exact_chunk=exact_chunk, **mask)
    assert all(x.dtype == dtype for x in got)
    assert got[0].is_contiguous()
    assert_close(got, oracle(tensors, LENGTHS, **mask))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 16, 63, 64, 65, 130]), max_size=5),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 2), (6, 2)]),
    head_dim=st.sampled_from([1, 6, 16, 24]),
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 2, 16, 17, 64, 65, 10**12]),
    scale=st.sampled_from([None, 0.0, -0.3, 0.4]),
    exact_chunk=st.sampled_from([None, None, 10, 48, 256]),
)
def test_any_shape(lengths, heads, head_dim, causal, window, scale, exact_chunk):
    tensors = inputs(lengths, *heads, head_dim)
    options = {"causal": causal, "window": window, "scale": scale}
    got = differentiate(attention, tensors, bounds(lengths), exact_chunk=exact_chunk, **options)
    assert_close(got, oracle(tensors, lengths, **options))


@pytest.mark.parametrize("mask", [{}, {"window": 700}, {"causal": False, "window": 1100}], ids=str)
def test_a_sample_longer_than_every_tile(mask):
    tensors = inputs([2200], 1, 1, 8)
    got = differentiate(attention, tensors, [0, 2200], **mask)
    assert_close(got, oracle(tensors, [2200], **mask))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_the_sdpa_back_end(mask, fused, monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def without_grouped_heads(q, k, v, *args, **options):  # as CUDA's fused float32 kernel
        assert q.shape[1] == k.shape[1] == v.shape[1]
        return sdpa(q, k, v, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", without_grouped_heads)
    if fused:
        monkeypatch.setattr(SdpaBackend, "is_fused", lambda self, q: True)
    tensors = inputs(LENGTHS)
    expected = oracle(tensors, LENGTHS, **mask)
    for kind in ("contiguous", "backwards"):
        rows, edges, positions = shard(LENGTHS, kind, 1, 0, unit=16)
        moved, options = [x[rows] for x in tensors], {"positions": positions, **mask}
        got = differentiate(attention, moved, edges, backend="sdpa", **options)
        assert_close(got, [x[rows] for x in expected], kind)


@MODES
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_no_token_sees_another_sample(mask, exact_chunk):
    tensors, edges = inputs(LENGTHS), bounds(LENGTHS)
    clean = differentiate(attention, tensors, edges, exact_chunk=exact_chunk, **mask)
    for sample in (0, 2, 3, 4):
        rows = slice(*edges[sample : sample + 2].tolist())
        poisoned = [torch.full_like(x, torch.nan) for x in tensors]
        for target, source in zip(poisoned, tensors, strict=True):
            target[rows] = source[rows]
        got = differentiate(attention, poisoned, edges, exact_chunk=exact_chunk, **mask)
        assert_same_bits([x[rows] for x in got], [x[rows] for x in clean])


@MODES
def test_any_strides(exact_chunk):
    tensors = inputs(LENGTHS)
    expected = oracle(tensors, LENGTHS)
    for order in ((1, 0, 2), (2, 1, 0)):
        moved = [x.permute(order).contiguous().permute(order) for x in tensors]
        got = differentiate(attention, moved, bounds(LENGTHS), exact_chunk=exact_chunk)
        assert_close(got, expected)
    tensors[3] = torch.ones(()).expand_as(tensors[0])  # what `out.sum()` sends back
    got = differentiate(attention, tensors, bounds(LENGTHS), exact_chunk=exact_chunk)
    assert_close(got, oracle(tensors, LENGTHS))


@MODES
def test_tokens_stored_out_of_order(exact_chunk):
    tensors = inputs(LENGTHS)
    rows, edges, positions = shard(LENGTHS, "backwards", 1, 0, unit=32)
    moved = [x[rows] for x in tensors]
    got = differentiate(attention, moved, edges, positions=positions, exact_chunk=exact_chunk)
    assert_close(got, [x[rows] for x in oracle(tensors, LENGTHS)])


@MODES
def test_one_packing_serves_scoring_training_and_every_mask(exact_chunk):
    tensors, packing = inputs(LENGTHS), Packing(bounds(LENGTHS))
    assert (packing.tokens, packing.lengths) == (sum(LENGTHS), tuple(LENGTHS))
    for mask in MASKS:
        with torch.inference_mode():
            scored = attention(*tensors[:3], packing, exact_chunk=exact_chunk, **mask)
        with torch.autocast("cpu", torch.bfloat16):
            got = differentiate(attention, tensors, packing, exact_chunk=exact_chunk, **mask)
        assert torch.equal(scored, got[0])
        assert_close(got, oracle(tensors, LENGTHS, **mask))


class LargestStorage(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("options", [{}, {"window": 3000}, {"exact_chunk": 1024}], ids=str)
def test_no_tensor_grows_with_the_square_of_the_tokens(options):
    largest = []
    for tokens in (3200, 6400):
        with LargestStorage() as mode:
            differentiate(attention, inputs([tokens], 1, 1, 4), [0, tokens], **options)
        largest.append(mode.largest)
    assert largest[1] <= 2 * largest[0]


@pytest.mark.parametrize("causal", [True, False])
def test_a_device_without_a_fused_kernel_holds_no_square_of_scores(causal):
    tokens, options = 3200, {"causal": causal, "backend": "sdpa"}
    with sdpa_kernel(SDPBackend.MATH), LargestStorage() as mode:
        differentiate(attention, inputs([tokens], 2, 1, 4), [0, tokens], **options)
    assert mode.largest <= 2 * 2 * 256 * tokens * 4  # two bands of two heads


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.float32, 64), (torch.float32, 6), (torch.float16, 64), (torch.float64, 16)],
    ids=str,
)
def test_sdpa_on_a_gpu_is_right_and_holds_no_square_of_scores(dtype, head_dim, causal):
    def run(tensors, lengths):
        return differentiate(attention, tensors, bounds(lengths), causal=causal, backend="sdpa")

    tensors = inputs(LENGTHS, 4, 2, head_dim, dtype, device="cuda")
    assert_close(run(tensors, LENGTHS), oracle(tensors, LENGTHS, causal=causal))
    tokens = 16384
    tensors = inputs([tokens], 4, 2, head_dim, dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(tensors, [tokens])
    assert torch.cuda.max_memory_allocated() - before < 4 * tokens**2 * dtype.itemsize / 2


def test_views_are_read_in_place():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__)
            return func(*args, **(kwargs or {}))

    views, packing, called = torch.randn(100, 8, 16).split([4, 2, 2], 1), Packing([0, 100]), set()
    attention(*views, packing)
    with Watch():
        attention(*views, packing)
    assert called == {"new_empty.default"}


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    *qkv, d_out = tensors = inputs(LENGTHS)
    expected = differentiate(attention, tensors, bounds(LENGTHS))[1 + wanted]
    qkv[wanted].requires_grad_()
    attention(*qkv, bounds(LENGTHS)).backward(d_out)
    assert_same_bits([qkv[wanted].grad], [expected])


def test_torch_compile_goes_around_it():
    def note(graph, _):
        traced.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    tensors, traced = inputs([3, 9]), []
    compiled = torch.compile(lambda q, k, v: attention(2 * q, k, v, [0, 3, 12]), backend=note)
    assert_close(differentiate(compiled, tensors), oracle(tensors, [3, 9], scale=0.5))
    assert traced == ["mul"]


def test_a_tensor_without_memory_is_refused():
    with pytest.raises(TypeError, match="TwoTensor has no memory"):
        attention(*(TwoTensor(x, x) for x in inputs([3])[:3]), [0, 3])


def test_scores_far_apart():
    tensors = inputs(LENGTHS)
    tensors[:2] = [(10 * x).round() for x in tensors[:2]]  # so that float32 scores are exact
    assert_close(
        differentiate(attention, tensors, bounds(LENGTHS))[::3], oracle(tensors, LENGTHS)[::3]
    )


@pytest.mark.parametrize("strided", [False, True])
def test_a_back_end_of_ones_own(strided):
    class Dense(Backend):
        name, takes_strided = "dense", strided

        def __call__(self, q, k, v, plan, scale):
            assert [x.is_contiguous() for x in (q, k, v)] == [not strided] * 3
            return dense(q, k, v, [span.queries.length for span in plan.spans], scale=scale)

    tensors = inputs(LENGTHS)
    views = torch.cat(tensors, 1).split([x.shape[1] for x in tensors], 1)
    got = differentiate(attention, views, bounds(LENGTHS), backend=Dense())
    assert_close(got, oracle(tensors, LENGTHS))
    with pytest.raises(ValueError, match="no exact mode"):
        attention(*tensors[:3], bounds(LENGTHS), backend=Dense(), exact_chunk=8)


@pytest.mark.parametrize("asked", [None, "numba"])
def test_the_cpu_uses_numba(asked):
    assert select_backend(torch.zeros(1, 1, 8), asked, exact=True).name == "numba"


def test_sdpa_is_itself_on_a_cpu_and_has_no_exact_mode():
    assert select_backend(torch.zeros(1, 1, 8), "sdpa").name == "sdpa"
    with pytest.raises(ValueError, match="no exact mode"):
        select_backend(torch.zeros(1, 1, 8), "sdpa", exact=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": [0, 4, 3, 6]}, ValueError, "must rise.*entry 2 is 3 after 4"),
        ({"cu_seqlens": [0, 2, 5]}, ValueError, "ends at 5 and q has 6 tokens"),
        ({"cu_seqlens": [0, 7]}, ValueError, "ends at 7 and q has 6 tokens"),
        ({"cu_seqlens": [0, 10**9]}, ValueError, "ends at 1000000000 and q has 6 tokens"),
        ({"cu_seqlens": [1, 6]}, ValueError, "start at 0"),
        ({"cu_seqlens": []}, ValueError, "start at 0"),
        ({"cu_seqlens": [0, 2**40]}, ValueError, "the limit is"),
        ({"cu_seqlens": [0.0, 6.0]}, TypeError, "must hold integers"),
        ({"cu_seqlens": [[0, 6]]}, ValueError, "one dimension"),
        ({"cu_seqlens": None}, TypeError, "tensor or a list of integers"),
        ({"q": torch.zeros(6, 3, 16)}, ValueError, "3 query heads do not divide into 2"),
        ({"q": torch.zeros(1, 6, 4, 16)}, ValueError, r"\[tokens, heads, head_dim\]"),
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"v": torch.zeros(6, 1, 16)}, ValueError, "the heads of v"),
        ({"v": torch.zeros(6, 2, 16).half()}, TypeError, "must share one of"),
        ({"v": torch.zeros(6, 2, 16, device="meta")}, ValueError, "different devices"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (3, 0)}, TypeError, "window must be an integer"),
        ({"exact_chunk": True}, TypeError, "exact_chunk must be an integer"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"backend": "best"}, ValueError, "unknown back end 'best'.*sdpa"),
        ({"positions": [0, 1]}, ValueError, "there are 2 positions"),
        ({"positions": [0, 1, 2, 3, 4, 5]}, ValueError, "no rank holds position 0 of sample 1"),
        ({"positions": [0, 0, 0, 1, 2, 3]}, ValueError, "position 0 of sample 0 is held twice"),
        ({"positions": [-1, 0, 0, 1, 2, 3]}, ValueError, "negative"),
        ({"positions": [0, 1, 3, 0, 1, 2], "exact_chunk": 2}, ValueError, "from position 3"),
        ({"cu_seqlens": Packing([0, 6]), "positions": range(6)}, ValueError, "already has"),
    ],
)
def test_bad_input_names_its_cause(change, error, message):
    q, k, v, _ = inputs([6])
    with pytest.raises(error, match=message):
        attention(**{"q": q, "k": k, "v": v, "cu_seqlens": [0, 2, 6], **change})
