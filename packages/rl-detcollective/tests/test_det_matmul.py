"""`matmul` against its order written out in NumPy, and against float64."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from det_reference import assert_same, strided

from rl_detcollective import matmul, tree_sum
from rl_detcollective._matmul import reference

DTYPES = (torch.float32, torch.bfloat16)


@pytest.fixture(autouse=True)
def keep_the_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def operands(rows, inner, columns, seed=0):
    generator = torch.manual_seed(seed)
    return (torch.randn(s, generator=generator) for s in ((rows, inner), (inner, columns)))


@pytest.mark.parametrize("seed", range(4))
def test_every_output_is_one_chain_a_leaf_and_then_the_tree(seed):
    draw = random.Random(seed)
    for case in range(40):
        leaves, parts = draw.choice([1, 1, 2, 3, 6, 7, 8]), draw.choice([1, 1, 2])
        inner = leaves * parts * draw.choice([1, 3, 16, 32, 37])
        rows, columns = draw.choice([1, 2, 3, 5, 8, 9, 17, 50]), draw.choice([1, 16, 23, 70, 130])
        a, b = (x.to(draw.choice(DTYPES)) for x in operands(rows, inner, columns, case))
        found = matmul(strided(a, draw), strided(b, draw), leaves=leaves, parts=parts)
        assert_same(found, reference.matmul(a, b, leaves, parts), (seed, case))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "leaves"),
    [(300, 576, 1100, 3), (2200, 1536, 200, 3), (270, 4608, 290, 1), (270, 5000, 290, 8)],
)
def test_no_shape_layout_or_thread_count_changes_a_bit(rows, inner, columns, leaves, dtype):
    a, b = (x.to(dtype) for x in operands(rows, inner, columns))
    whole, draw = matmul(a, b, leaves=leaves), random.Random(inner)
    assert_same(whole[-3:, -5:], reference.matmul(a[-3:], b[:, -5:], leaves))
    error = (whole - a.double() @ b.double()).abs()
    assert (error < 2**-20 * (a.float().abs() @ b.float().abs())).all()
    weight = b.T.contiguous().T
    for count in (1, 2, 3, 4, 7, 8, 9, 16, 33, 64, 200, rows):
        torch.set_num_threads(draw.choice([1, 2, 3, 6]))
        picked = torch.tensor(draw.sample(range(rows), count))
        some = slice(draw.randrange(20), columns - draw.randrange(20))
        for left, right in ((a[picked], weight), (strided(a[picked], draw), strided(b, draw))):
            assert_same(matmul(left, right[:, some], leaves=leaves), whole[picked, some], count)


@pytest.mark.parametrize("seed", range(3))
def test_pairs_add_every_product_and_results_are_rounded_once(seed):
    draw = random.Random(seed)
    for case in range(60):
        leaves, parts = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2])
        inner = leaves * parts * draw.choice([1, 3, 32, 37, 64, 1503])
        rows, columns = draw.choice([1, 3, 8, 9, 17, 50, 270]), draw.choice([1, 16, 23, 70, 330])
        # Sums of small integers are exact in any order.
        a, b = (x.mul(3).round().bfloat16() for x in operands(rows, inner, columns, case))
        dtype, paired = draw.choice(DTYPES), draw.random() < 0.8
        options = {"leaves": leaves, "parts": parts, "dtype": dtype, "paired": paired}
        found = matmul(strided(a, draw), strided(b, draw), **options)
        assert found.dtype == dtype
        assert torch.equal(found, (a.double() @ b.double()).to(dtype)), (seed, case)


def test_pairs_are_batch_invariant_too():
    a, b = (x.bfloat16() for x in operands(300, 4608, 330))
    whole, draw = matmul(a, b, paired=True), random.Random(0)
    error = (whole - a.double() @ b.double()).abs()
    assert (error < 2**-20 * (a.float().abs() @ b.float().abs())).all()
    for count in (1, 3, 8, 9, 33, 200):
        torch.set_num_threads(draw.choice([1, 2, 3]))
        for left, right in ((a, b.T.contiguous().T), (strided(a, draw), strided(b, draw))):
            assert_same(matmul(left[-count:], right, paired=True), whole[-count:], count)


@pytest.mark.parametrize(("leaves", "ranks"), [(8, 2), (8, 4), (6, 3), (3, 3)])
def test_ranks_that_share_the_leaves_get_the_same_bits(leaves, ranks):
    a, b = operands(20, 2 * leaves * 24, 40)
    lefts, rights = a.view(20, 2, ranks, -1), b.view(2, ranks, -1, 40)
    partial = [
        matmul(
            lefts[:, :, r].flatten(1), rights[:, r].flatten(0, 1), leaves=leaves // ranks, parts=2
        )
        for r in range(ranks)
    ]
    assert_same(tree_sum(partial), matmul(a, b, leaves=leaves, parts=2))
    assert not torch.equal(matmul(a, b), matmul(a, b, leaves=leaves))


@pytest.mark.parametrize("rows", [3, 20, 301])
def test_out_is_filled_and_nothing_beside_it(rows):
    a, b = operands(rows, 64, 333)
    b = b.T.contiguous().T
    expected, frame = matmul(a, b), torch.full((rows + 2, 340), 7.0)
    inside = frame[1:-1, 3:336]
    assert matmul(a, b, out=inside) is inside
    assert_same(inside, expected)
    assert (frame == 7).sum() == frame.numel() - inside.numel()
    assert_same(matmul(a, b, out=torch.empty(333, rows).T), expected)
    assert_same(matmul(a, b[:, :64], out=a), expected[:, :64])


def test_infinity_and_nan_stay_in_their_own_rows():
    a, b = operands(9, 32, 20)
    clean = matmul(a, b)
    a[8, 3], a[2, 0] = torch.inf, torch.nan
    found = matmul(a, b)
    assert found[2].isnan().all()
    assert torch.equal(found[8], b[3] * torch.inf)
    assert_same(found[3:8], clean[3:8])


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_operands(shape):
    a, b = operands(*shape)
    assert_same(matmul(a, b, leaves=2), a @ b)


def test_threads_may_multiply_at_once():
    pairs = [tuple(operands(70, 300, 90 + seed, seed)) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for found, pair in zip(pool.map(lambda pair: matmul(*pair), pairs), pairs, strict=True):
            assert_same(found, matmul(*pair))


def test_gradients():
    a, b = (x.requires_grad_() for x in operands(7, 12, 5))
    found = torch.autograd.grad(matmul(a, b, leaves=3).square().sum(), (a, b))
    expected = torch.autograd.grad((a.double() @ b.double()).square().sum(), (a, b))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": [[1.0]]}, "dense tensors, not list"),
        ({"a": torch.ones(2, 6).double()}, "float32 or bfloat16, not torch.float64"),
        ({"a": torch.ones(6)}, r"cannot multiply \[6\] by \[6, 3\]"),
        ({"b": torch.ones(5, 3)}, "cannot multiply"),
        ({"b": torch.ones(6, 3, device="meta")}, "on cpu and meta"),
        ({"leaves": 4}, "K = 6 does not divide"),
        ({"leaves": 0}, "positive integers"),
        ({"parts": 2.0}, "positive integers"),
        ({"out": torch.ones(2, 3).bfloat16()}, "out must be a float32"),
        ({"dtype": torch.float16}, "dtype must be float32 or bfloat16"),
        ({"out": torch.ones(3, 2)}, r"out must be \[2, 3\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        matmul(**{"a": torch.ones(2, 6), "b": torch.ones(6, 3)} | change)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_the_narrower_tiles_of_avx2_give_the_same_bits(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    files = [__file__, Path(__file__).with_name("test_det_compact.py")]
    command = [sys.executable, "-m", "pytest", "-qx", *files, "-k", "not avx2 and not shares"]
    subprocess.run(command, env=os.environ | avx2 | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)
