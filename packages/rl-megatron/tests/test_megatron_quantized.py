"""Quantised checkpoints and `lora.quantize`, against plain copies and against `transformers`."""

import functools
import importlib.util
import json
import shutil
import socket
from typing import get_args

import pytest
import torch
from megatron_families import digest
from megatron_fixtures import (
    PRELOAD,
    VOCAB,
    add_tokenizer,
    command,
    layout_id,
    make_config,
    make_model,
    make_samples,
    on_ranks,
    slow,
)
from megatron_published import load_model, make_published, save_tensors, scores_of, stored_tensors
from megatron_simulated_cuda import interpret_triton

import rl_megatron
from rl_megatron import InputError
from rl_megatron._dist.server_plan import served_adapter
from rl_megatron._families.find import find_policy
from rl_megatron._families.quantized import BLOCKS, Format
from rl_megatron._learner.learner import network_of
from rl_megatron._model.packed import PackedMatrix
from rl_testing import run_ranks

LONG = make_samples()[0]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The blocks divide few of the sizes, so that TP cuts inside them and the last ones are short.
TABLES = {
    "deepseek_v3": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [12, 10]},
    "ministral3": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "gpt_oss": {"quant_method": "mxfp4"},
}
NAMES = list(TABLES)


def as_fp8(name, weight, block):
    """The tensors to store, and the values that they stand for."""
    height, width = block or weight.shape
    scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) / 100 + 0.003
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale_inv": scales if block else scales.squeeze()}
    static = {} if block else {name.replace("weight", "activation_scale"): torch.tensor(0.1)}
    return stored | static, codes.float() * spread


def as_mxfp4(name, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def make(name):
        """A quantised folder, and a plain one with the same values."""
        torch.manual_seed(0)
        plain = make_published(tmp_path_factory.mktemp(name), name)
        quantized = shutil.copytree(plain, plain.with_name(f"{name}-quantized"))
        values, stored = stored_tensors(plain), {}
        for key, weight in values.items():
            own = {key: weight}
            if name == "gpt_oss" and weight.dim() == 3:
                own, values[key] = as_mxfp4(key, weight)
            elif name != "gpt_oss" and "proj" in key and "model.layers" in key:
                own, values[key] = as_fp8(key, weight, TABLES[name]["weight_block_size"])
            stored |= own
        save_tensors(plain, values)
        save_tensors(quantized, stored)
        with_config(quantized, quantization_config=TABLES[name])
        return quantized, plain

    return make


def frozen_bytes(network):
    """All memory behind the frozen weights, and what they would take in bfloat16."""
    frozen = [weight for weight in network.all_weights if not weight.param.requires_grad]
    tensors = [x.param for x in frozen]
    tensors += [t for x in frozen if x.packed for t in (x.packed.codes, x.packed.scales, x.room)]
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return sum(held.values()), 2 * sum(weight.param.numel() for weight in frozen)


def exact(folder, layout=(), **settings):
    algorithm = {"name": "ppo", "kl_coef": 0.1}  # a critic and a reference share the weights
    settings = {"lora": {"rank": 3}, "dtype": "bfloat16"} | settings
    return make_config(folder, layout, algorithm, exact=True, exact_chunk=16, **settings)


def digests(configs):
    return on_ranks(lambda _: [digest(config) for config in configs], configs[0])[0]


@pytest.fixture(scope="module")
def of_plain_copies(folders):
    return dict(zip(NAMES, digests([exact(folders(x)[1]) for x in NAMES]), strict=True))


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (NAMES, {}),
        slow(NAMES, {"tp": 2, "pp": 2}),
        slow(["deepseek_v3", "gpt_oss"], {"tp": 4, "ep": 2, "etp": 2}),
    ],
    ids=layout_id,
)
def test_with_lora_a_checkpoint_samples_and_trains_as_its_plain_copy(
    folders, of_plain_copies, names, layout
):
    found = digests([exact(folders(name)[0], layout) for name in names])
    assert found == [of_plain_copies[name] for name in names]


def saved_after_an_update(config, folder):
    trainer = rl_megatron.Trainer(config)
    before = trainer.log_probs([LONG])[0].cpu()
    trainer.update(make_samples())
    trainer.save_model(folder)
    network = network_of(trainer.policy)
    formats = sorted({x.packed.format for x in network.all_weights if x.packed})
    return before, trainer.log_probs([LONG])[0].cpu(), formats


def test_a_checkpoint_stays_quantised_only_while_it_is_frozen_and_is_saved_plain(folders, tmp_path):
    cases = [(name, lora) for name in NAMES for lora in ({}, {"rank": 3})]
    configs = [make_config(folders(name)[0], lora=lora) for name, lora in cases]

    def each(_):
        return [saved_after_an_update(x, tmp_path / str(at)) for at, x in enumerate(configs)]

    for at, (before, after, formats) in enumerate(on_ranks(each, configs[0])[0]):
        (name, lora), saved = cases[at], tmp_path / str(at)
        quantized, plain = folders(name)
        assert formats == [TABLES[name]["quant_method"]] * bool(lora)
        torch.testing.assert_close(before, scores_of(load_model(plain), LONG), rtol=0, atol=5e-5)
        torch.testing.assert_close(after, scores_of(load_model(saved), LONG), rtol=0, atol=5e-5)
        assert "quantization_config" not in (saved / "config.json").read_text()
        tensors, start = stored_tensors(saved), stored_tensors(plain)
        assert tensors.keys() == start.keys()
        if name == "deepseek_v3":  # its layer for multi-token prediction is quantised too
            carried = "model.layers.3.eh_proj.weight"
            assert stored_tensors(quantized)[carried].dtype == torch.float8_e4m3fn
            assert tensors[carried].equal(start[carried].bfloat16())


@pytest.mark.parametrize(("bits", "most_error", "most_bytes"), [(8, 0.01, 0.6), slow(4, 0.15, 0.4)])
def test_lora_quantize_trains_on_weights_near_the_model_s(tmp_path, bits, most_error, most_bytes):
    def run(config):
        trainer = rl_megatron.Trainer(config)
        trainer.save_model(tmp_path / "hf")
        return frozen_bytes(network_of(trainer.policy)), digest(config)

    # The head unpacks this table in three slices, of its rows and of its columns.
    sizes = {"hidden_size": 384, "intermediate_size": 128, "num_key_value_heads": 1}
    model = make_model(tmp_path / "model", "llama", num_hidden_layers=8, head_dim=16, **sizes)
    config = exact(model, lora={"rank": 3, "quantize": bits})
    (held, plain), found = on_ranks(run, config)[0]
    assert held <= most_bytes * plain
    start, saved = stored_tensors(model), stored_tensors(tmp_path / "hf")
    for name, weight in start.items():
        error = (saved[name] - weight).norm() / weight.norm()
        assert 0 < error < most_error if weight.dim() == 2 else error < 0.004, name
    assert [found] == digests([exact(tmp_path / "hf")])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_lora_quantize_has_one_digest_where_tp_cuts_its_blocks(folders, bits):
    lora = {"rank": 3, "quantize": bits}
    one, cut = (
        digests([exact(folders(name)[1], layout, lora=lora) for name in ("deepseek_v3", "gpt_oss")])
        for layout in ({}, {"tp": 4, "etp": 2})
    )
    assert one == cut


def every_code(form, device):
    """Each byte in each of three experts' rows, and what it stands for."""
    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 2, 1)
    codes[codes & 127 == 127] -= int(form == "fp8")  # not NaN
    if form == "mxfp4":
        values = FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()]
        scales = (torch.arange(96) * 2.6).to(torch.uint8).view(3, 2, 16)
        factors = (2.0 ** (scales.double() - 127)).float()
    else:
        values = codes.view(torch.float8_e4m3fn if form == "fp8" else torch.int8).float()
        scales = factors = torch.rand(3, 2, 2, generator=torch.manual_seed(0))
    expected = values * factors.repeat_interleave(BLOCKS[form], 2)
    return PackedMatrix(form, codes.to(device), scales.to(device), BLOCKS[form], 5), expected


def check_kernel(unpack, device):
    for form in get_args(Format):
        for dtype in (torch.float32, torch.bfloat16):
            packed, expected = every_code(form, device)
            expected = expected[..., 5:-2].to(dtype)
            expected[1] = 7  # an expert that has no rows is left alone
            out = torch.full(expected.shape, 7, dtype=dtype, device=device)
            bounds = torch.tensor([0, 4, 4, 5], device=device)
            unpack(form, out, packed.codes, packed.scales, bounds, packed.block, packed.offset)
            assert out.cpu().equal(expected), (form, dtype)


def test_every_code_unpacks_as_in_torch():
    from rl_megatron._model.kernels.unpack_cpu import unpack

    check_kernel(unpack, "cpu")


def check_triton(device):
    if device == "cpu":
        interpret_triton()
    from rl_megatron._model.kernels.unpack_cuda import unpack

    check_kernel(unpack, device)


def compile_triton():
    import triton
    from triton.backends.compiler import GPUTarget

    from rl_megatron._model.kernels.unpack_cuda import unpack_row

    for form in get_args(Format):
        pointers = ["*i16", "*u8", "*u8" if form == "mxfp4" else "*fp32", "*i64"]
        types = [*pointers, *["i32"] * 5, *["constexpr"] * 3]
        signature = dict(zip(unpack_row.arg_names, types, strict=True))
        constants = {"BLOCK": BLOCKS[form], "FORM": form, "COLUMNS": 1024}
        source = triton.compiler.ASTSource(unpack_row, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 80, 32)).asm["cubin"]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    "check",
    [
        functools.partial(check_triton, "cpu"),
        pytest.param(functools.partial(check_triton, "cuda"), marks=pytest.mark.cuda),
        slow(compile_triton),
    ],
    ids=["interpreted", "cuda", "compiled"],
)
def test_the_triton_kernel(check):
    run_ranks(check, 1, backend=None, preload=PRELOAD)


def test_a_faulty_checkpoint_is_refused_by_name(folders, tmp_path):
    query = "model.layers.0.self_attn.q_a_proj.weight"
    experts = "model.layers.0.mlp.experts.down_proj"
    cases = [
        ("deepseek_v3", f"{query}_scale_inv", lambda x: x[:1], r"blocks of 12 × 10 imply \[2, 4\]"),
        ("deepseek_v3", f"{query}_scale_inv", lambda x: x / 0, "not finite"),
        ("deepseek_v3", f"{query}_scale_inv", None, "read only with their scales"),
        ("deepseek_v3", query, lambda x: x.to(torch.float8_e5m2), "do not have fp8's dtypes"),
        ("deepseek_v3", query, lambda x: (x.float() * torch.nan).to(x.dtype), "not finite"),
        ("gpt_oss", f"{experts}_scales", None, "must be .experts, outputs, blocks, 16."),
        ("gpt_oss", f"{experts}_scales", lambda x: x | 255, "not finite"),
    ]
    for at, (name, tensor, change, _) in enumerate(cases):
        folder = shutil.copytree(folders(name)[0], tmp_path / str(at))
        tensors = stored_tensors(folder)
        old = tensors.pop(tensor)
        save_tensors(folder, tensors | ({tensor: change(old)} if change else {}))

    def each(_):
        for at, (*_, message) in enumerate(cases):
            with pytest.raises(InputError, match=message):
                rl_megatron.Trainer(make_config(tmp_path / str(at), lora={"rank": 2}))

    on_ranks(each, make_config(tmp_path / "0"))


def test_what_cannot_work_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders("gpt_oss")[0], tmp_path / "model")
    with_config(folder, quantization_config={"quant_method": "awq"})
    with pytest.raises(InputError, match='quant_method = "awq" is not supported'):
        find_policy(make_config(folder))
    with pytest.raises(ValueError, match="quantize needs a rank"):
        make_config(folder, lora={"quantize": 8})


@pytest.mark.slow
def test_servers_get_no_weights_that_do_not_fit_theirs(folders, tmp_path):
    quantized, plain = folders("ministral3")
    lora = {"rank": 2, "targets": ["q_proj"]}
    assert served_adapter(find_policy(make_config(quantized, lora=lora)), "vllm")
    assert not served_adapter(find_policy(make_config(plain, lora=lora | {"quantize": 8})), "vllm")

    add_tokenizer(folder := shutil.copytree(quantized, tmp_path / "model"), VOCAB)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "w5 w6", "answer": "w7"}')
    with socket.create_server(("127.0.0.1", 0)) as server:  # the refusal comes before any request
        (config := tmp_path / "run.toml").write_text(
            f'model = "{folder}"\nsteps = 1\n'
            '[data]\nprompts = "prompts.jsonl"\nreward = "exact"\nchat_template = false\n'
            '[sampling]\nengine = "vllm"\nmax_new_tokens = 4\nprompts_per_step = 1\n'
            f'urls = ["http://127.0.0.1:{server.getsockname()[1]}"]\n'
        )
        status, _, error = command("train", config, "--out", tmp_path / "out")
    assert status
    assert "not the plain weights that this run would send" in error
