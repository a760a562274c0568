"""Finding, loading and storing a program's tiles."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .. import _order
from .._blocks import BLOCK_FIELDS
from .._runtime.triton_math import clamp, exp

INTERPRETED = bool(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
LANES = tl.constexpr(_order.LANES)
PART = tl.constexpr(_order.PART)
_CUTOFF = tl.constexpr(_order.WEIGHT_CUTOFF)
# The interpreter multiplies bfloat16 wrongly.
_WIDEN = tl.constexpr(INTERPRETED)
_FIELDS = tl.constexpr(len(BLOCK_FIELDS))
_ROW, _COUNT, _DEPTH, _PATH, _LENGTH = (tl.constexpr(index) for index in range(5))


@triton.jit
def own_queries(blocks, heads, members, together, OWN: tl.constexpr):
    """This program's rows: `together` heads of one group for each token of its block.

    They share each load of the keys, which is what limits decoding.
    """
    # Late queries see the most keys, and long programs should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    parts = heads // together
    block = blocks + program // parts * _FIELDS
    head = (program % parts * together).to(tl.int64)
    tokens_m = tl.arange(0, OWN) // together
    return (
        block,
        head // members,
        (tl.load(block + _ROW) + tokens_m).to(tl.int64),
        head + tl.arange(0, OWN) % together,
        tl.load(block + _DEPTH) + tokens_m,
        tokens_m < tl.load(block + _COUNT),
    )


@triton.jit
def key_range(block, table, before, after):
    """The pages of a block's path, and the range of depths that its queries see."""
    depth = tl.load(block + _DEPTH)
    stop = tl.minimum(tl.load(block + _LENGTH), depth + tl.load(block + _COUNT) + after)
    return table + tl.load(block + _PATH), tl.maximum(depth - before, 0), stop


@triton.jit
def key_rows_at(depths, path, first, stop, key_rows, PAGE: tl.constexpr):
    held = (depths >= first) & (depths < stop)
    rows = tl.load(path + depths // PAGE, held, 0).to(tl.int64) * PAGE + depths % PAGE
    if key_rows is not None:
        rows = tl.load(key_rows + rows, held, 0).to(tl.int64)
    return rows, held


@triton.jit
def visible_scores(q_md, k_nd, block, depths_m, step, stop, before, after):
    """Unscaled scores, with -inf for hidden keys. Most steps have none, and skip the mask."""
    s_mn = tl.dot(q_md, tl.trans(k_nd), input_precision="ieee")
    depth = tl.load(block + _DEPTH)
    earliest, latest = depth + tl.load(block + _COUNT) - 1 - before, depth + after
    if (step < earliest) | (step + k_nd.shape[0] > tl.minimum(latest + 1, stop)):
        depths_n = (step + tl.arange(0, k_nd.shape[0]))[None, :]
        ahead_mn = depths_n - depths_m[:, None]
        seen_mn = (ahead_mn >= -before) & (ahead_mn <= after) & (depths_n < stop)
        s_mn = tl.where(seen_mn, s_mn, -float("inf"))
    return s_mn


@triton.jit
def weights_below(s, peak, scale):
    """`exp((s - peak) * scale)`, with the CPU's bits."""
    return exp(clamp((s - peak) * scale, _CUTOFF), _CUTOFF)


@triton.jit
def load_sinks(sinks, offsets, held):
    return tl.load(sinks + offsets, held, 0.0).to(tl.float32)


@triton.jit
def load_stats(stats, places, held):
    """An absent row gets a peak of +inf, which makes all its weights 0."""
    peak = tl.load(stats + 2 * places, held, float("inf"))
    return peak, tl.load(stats + 2 * places + 1, held, 0.0)


@triton.jit
def softmax_and_grads(s, dp, peak, share, delta, scale, AS_CPU: tl.constexpr):
    """The weights and the scores' gradients. Unless `AS_CPU`, those still lack the scale."""
    if AS_CPU:
        p = weights_below(s, peak, scale) * share
        ds = p * ((dp - delta) * scale)
    else:
        p = tl.exp2(s * (scale * LOG2_E) - peak)
        ds = p * (dp - delta)
    return p, ds


@triton.jit
def _locate(x, offsets, held, DIM: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    inside = held[:, None]
    if DIM < WIDTH:
        inside = inside & (columns < DIM)
    return x + offsets[:, None] + columns, inside


@triton.jit
def load(x, offsets, held, DIM: tl.constexpr, WIDTH: tl.constexpr):
    pointers, inside = _locate(x, offsets, held, DIM, WIDTH)
    tile = tl.load(pointers, inside, 0.0)
    if _WIDEN:
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def store(x, offsets, held, tile, DIM: tl.constexpr):
    pointers, inside = _locate(x, offsets, held, DIM, tile.shape[1])
    # A hidden step can turn -0 into 0, so every zero becomes 0.
    tl.store(pointers, (tile + 0.0).to(x.dtype.element_ty), inside)
