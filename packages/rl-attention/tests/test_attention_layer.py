"""The projection layer and its SGLang names."""

import pytest
import torch
from attention_reference import assert_same_bits, bounds, dense
from torch import nn

from rl_attention import Backend, PackedAttention, compat, select_backend
from rl_attention.compat import VisionAttention, VisionSdpaAttention

LENGTHS = [5, 0, 1, 70, 3]
TOKENS = sum(LENGTHS)


def flip_heads(q, k, position_embeddings, shape):
    assert q.is_contiguous()
    assert k.is_contiguous()
    return q.flip(1) * position_embeddings, k


TABLE = [
    *((name, {}, True) for name in ("fa3", "fa4", "triton_attn", "amx_attn")),
    *((name, {}, False) for name in ("sdpa", "flashinfer_cudnn", "xpu_attn", "aiter_attn", "mine")),
    ("fa3", {"qk_normalization": True}, False),
    ("fa3", {"customized_position_embedding_applier": flip_heads}, False),
    ("fa3", {"qk_normalization_by_head_size": True}, True),
    ("sdpa", {"qk_normalization_by_head_size": True}, False),
]


class Watching(VisionSdpaAttention):
    """Keeps its input, and returns a result that is not contiguous."""

    def forward(self, q, k, v, **kwargs):
        self.seen = q, k, v
        return super().forward(q, k, v, **kwargs).transpose(0, 1).contiguous().transpose(0, 1)


def run(layer, x, *args, **kwargs):
    """The output and all gradients, and the projection's buffer."""
    projected = []
    with layer.qkv_proj.register_forward_hook(lambda _, args, out: projected.append(out)):
        out = layer(x, *args, **kwargs)
    grads = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
    return [out.detach(), *grads], projected[0]


def shares(x, buffer):
    return x.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("use_qkv_parallel", "num_kv_heads"), [(True, 2), (False, None)])
@pytest.mark.parametrize(("name", "options", "views"), TABLE)
def test_every_row_of_the_table(
    name, options, views, use_qkv_parallel, num_kv_heads, dtype, monkeypatch
):
    monkeypatch.setitem(compat.QKV_BACKEND_IMPL, name, Watching)
    torch.manual_seed(0)
    layer = VisionAttention(64, 4, 64, use_qkv_parallel, name, True, num_kv_heads, **options)
    layer.to(dtype)
    assert layer.pass_strided_qkv is views
    x = torch.randn(1, TOKENS, 64, dtype=dtype, requires_grad=True)
    applier = "customized_position_embedding_applier" in options
    call = {"cu_seqlens": bounds(LENGTHS), "position_embeddings": 2.0 if applier else None}

    first, buffer = run(layer, x, **call)
    seen = layer.qkv_backend.seen
    untouched = views and "qk_normalization_by_head_size" not in options
    assert [shares(part, buffer) for part in seen] == [untouched, untouched, views]
    assert [part.is_contiguous() for part in seen] == [not untouched, not untouched, not views]
    assert all(part.stride(-1) == 1 and part.shape[::2] == (TOKENS, 16) for part in seen)

    if not applier:  # which is promised dense input
        layer.pass_strided_qkv = not views
        second, buffer = run(layer, x, **call)
        assert shares(layer.qkv_backend.seen[2], buffer) is not views
        assert_same_bits(second, first)


@pytest.mark.parametrize("head_dim", [1, 2, 5, 6, 8, 12, 16, 72])
@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (4, 2), (3, 3)], ids=str)
def test_views_and_copies_have_the_same_bits_however_rows_are_aligned(heads, head_dim):
    torch.manual_seed(0)
    layer = PackedAttention(8, heads[0], num_kv_heads=heads[1], head_dim=head_dim)
    for lengths in ([1], [5, 1, 2, 3, 7, 67, 2]):
        x = torch.randn(sum(lengths), 8, requires_grad=True)
        results = []
        for layer.pass_strided_qkv in (True, False):
            results.append(run(layer, x, bounds(lengths))[0])
        assert_same_bits(*results)


@pytest.mark.parametrize(
    ("strided", "options", "views"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"qk_norm": "head"}, True),
        (True, {"qk_norm": "width"}, False),
        (True, {"position_applier": flip_heads}, False),
    ],
)
def test_in_the_own_layer_the_back_end_decides(strided, options, views):
    class Mine(Backend):
        name, takes_strided = "mine", strided

        def __call__(self, q, k, v, plan, scale):
            self.v = v
            return select_backend(q)(q, k, v, plan, scale)

    layer = PackedAttention(64, 4, backend=Mine(), **options)
    _, buffer = run(layer, torch.randn(TOKENS, 64, requires_grad=True), bounds(LENGTHS))
    assert layer.pass_strided_qkv is shares(layer.backend.v, buffer) is views
    assert PackedAttention(64, 4, backend="sdpa").pass_strided_qkv


@pytest.mark.parametrize("half_tables", [False, True])
@pytest.mark.parametrize("qk_norm", [None, "head", "width"])
def test_the_layer_against_its_formula(qk_norm, half_tables):
    torch.manual_seed(0)
    options = {"window": 9, "scale": 0.3}
    layer = PackedAttention(20, 4, num_kv_heads=2, head_dim=8, qk_norm=qk_norm, **options).double()
    x, angles = torch.randn(TOKENS, 20).double(), torch.randn(TOKENS, 4).double()

    def prepare(part):
        if qk_norm is not None:
            rows = part.reshape(TOKENS, -1, 8 if qk_norm == "head" else part.shape[1])
            part = rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        turned = torch.complex(*part.reshape(TOKENS, -1, 8).chunk(2, -1))
        turned = turned * torch.exp(1j * angles)[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = layer.qkv_proj(x).split([32, 16, 16], 1)
    out = dense(prepare(q), prepare(k), v.view(TOKENS, 2, 8), LENGTHS, **options)
    table = angles if half_tables else angles.repeat(1, 2)
    got = layer(x, bounds(LENGTHS), (table.cos(), table.sin()))
    torch.testing.assert_close(got, layer.proj(out.flatten(1)))


@pytest.mark.parametrize("use_qkv_parallel", [True, False])
def test_vision_attention_equals_torch_multihead_attention(use_qkv_parallel):
    torch.manual_seed(0)
    peer = nn.MultiheadAttention(32, 4, batch_first=True)
    nn.init.normal_(peer.in_proj_bias)
    layer = VisionAttention(32, 4, 32, use_qkv_parallel, "sdpa", prefix="blocks.0", dropout=0.0)
    rows = torch.arange(96)
    if not use_qkv_parallel:
        rows = rows.view(3, 4, 8).transpose(0, 1).flatten()
    layer.qkv_proj.load_state_dict(
        {"weight": peer.in_proj_weight[rows], "bias": peer.in_proj_bias[rows]}
    )
    layer.proj.load_state_dict(peer.out_proj.state_dict())
    x = torch.randn(3, 7, 32)
    expected = peer(x, x, x)[0]
    torch.testing.assert_close(layer(x), expected)
    packed = layer(x.view(1, 21, 32), cu_seqlens=bounds([7, 7, 0, 7]))
    torch.testing.assert_close(packed, expected.reshape(1, 21, 32))
    assert layer(x[:1, :0], cu_seqlens=bounds([0])).shape == (1, 0, 32)


def test_both_spellings_of_rotary_tables_reach_the_layer():
    layer, x = VisionAttention(32, 4, 32, True, "sdpa"), torch.randn(1, 7, 32)
    cos, sin = torch.randn(2, 7, 4)
    turned = layer(x, position_embeddings=(cos, sin))
    assert torch.equal(turned, layer(x, rotary_pos_emb_cos=cos, rotary_pos_emb_sin=sin))
    assert not torch.allclose(turned, layer(x))


@pytest.mark.parametrize(
    "name", ["fa3", "fa4", "amx_attn", "flashinfer_cudnn", "xpu_attn", "aiter_attn"]
)
def test_a_name_without_an_implementation_says_how_to_register_one(name):
    with pytest.raises(ValueError, match=rf"register one with .*QKV_BACKEND_IMPL\['{name}'\] = "):
        VisionAttention(32, 4, 32, True, name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_heads": 5}, ValueError, "embed_dim 32 does not divide into 5"),
        ({"num_heads": 0}, ValueError, "num_heads must be at least 1"),
        ({"projection_size": 30}, ValueError, "projection_size 30 does not divide"),
        ({"num_kv_heads": 3}, ValueError, "4 query heads do not divide into 3"),
        ({"num_kv_heads": 2, "use_qkv_parallel": False}, ValueError, "need use_qkv_parallel"),
        ({"qk_normalization": True, "qk_normalization_by_head_size": True}, ValueError, "one of"),
        ({"dropout": 0.1}, ValueError, "dropout=0.1 is not supported"),
        ({"num_head": 4}, TypeError, "unexpected keyword argument 'num_head'"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"embed_dim": 32, "num_heads": 4, "projection_size": 32, "use_qkv_parallel": True}
    with pytest.raises(error, match=message):
        VisionAttention(**{**good, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": bounds([3, 3])}, "must end at the token count"),
        ({"x": torch.zeros(1, 7, 30)}, r"x must be \[..., tokens, 32\]"),
        ({"attention_mask": torch.ones(7, 7)}, "attention_mask is not supported"),
        ({"position_embeddings": (torch.ones(6, 4), torch.ones(6, 4))}, "rotary cos and sin"),
        ({"rotary_pos_emb_cos": torch.ones(7, 4)}, "go together"),
    ],
)
def test_bad_calls(change, message):
    with pytest.raises(ValueError, match=message):
        VisionAttention(32, 4, 32, True, "sdpa")(**{"x": torch.zeros(1, 7, 32), **change})


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_default_back_end_runs_cpu_tensors_on_any_host(has_gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: has_gpu)
        layer = VisionAttention(32, 4, 32, True).double()
    assert layer.pass_strided_qkv is has_gpu
    assert layer.qkv_backend._name is None  # so that a CPU gets numba, not the slower SDPA
    x = torch.randn(TOKENS, 32).double()
    q, k, v = layer.qkv_proj(x).view(TOKENS, 3, 4, 8).unbind(1)
    expected = layer.proj(dense(q, k, v, LENGTHS, causal=False).flatten(1))
    torch.testing.assert_close(layer(x[None], cu_seqlens=bounds(LENGTHS))[0], expected)


def test_a_back_end_asked_for_by_name_is_not_replaced():
    with pytest.raises(ValueError, match="back end 'triton' cannot run this call"):
        VisionAttention(32, 4, 32, True, "triton_attn").double()(torch.zeros(1, 7, 32).double())
