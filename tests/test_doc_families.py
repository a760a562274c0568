"""The manual's GPT-NeoX, as one file of a user's."""

import pytest
import torch
import transformers
from doc_pages import blocks
from tiny_inputs import TINY

from rl_megatron import Layout, TrainerConfig
from rl_megatron.models import check_model


@pytest.mark.parametrize(
    ("options", "settings", "layouts"),
    [
        ({}, {}, [Layout(tp=2, cp=2)]),
        pytest.param({}, {"lora": {"rank": 2}}, None, marks=pytest.mark.slow),
        pytest.param(
            {"use_parallel_residual": False, "tie_word_embeddings": True},
            {"dtype": "bfloat16"},
            [Layout(tp=4), Layout(dp=2, pp=2, recompute=True, distributed_optimizer=True)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_equals_transformers_and_is_exact(tmp_path, capsys, options, settings, layouts):
    (file,) = (block.text for block in blocks("python") if block.text.startswith("# gpt_neox.py\n"))
    (tmp_path / "gpt_neox.py").write_text(file)
    shape = TINY | {"num_hidden_layers": 2, "vocab_size": 101, "rotary_pct": 0.5}
    config = transformers.AutoConfig.for_model("gpt_neox", **shape | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, param in model.named_parameters():  # gains and biases must matter too
        param.data = 0.15 * torch.randn(param.shape, generator=generator) + ("norm.weight" in name)
    model.save_pretrained(tmp_path / "model")
    family = f"{tmp_path}/gpt_neox.py:FAMILY"
    config = TrainerConfig(model=tmp_path / "model", family=family, **settings)
    assert check_model(config, layouts=layouts), capsys.readouterr().out
