"""A tiny model of every family, all with one tokenizer, and the rows that they train on."""

import copy
import json
import shutil

import megatron_families
import megatron_hybrids
import megatron_published
import megatron_vision
import peft
import test_megatron_generic
import torch
import transformers
from megatron_fixtures import MODELS as LLAMA_LIKE
from test_megatron_quantized import TABLES, as_fp8, as_mxfp4, with_config

# One token is a whole tool call, so that even these models make some.
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
IDS = megatron_vision.IDS | {CALL: len(megatron_vision.IDS)}
# What the models are taught to write. Runs of one letter are what speculation can draft.
ODDS = {"a": 0.72, "b": 0.06, "c": 0.03, "</s>": 0.12, CALL: 0.06}
TEMPLATE = (
    "{% if tools %}<s>tools:{{ tools | length }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{% raw %}" + CALL + "{% endraw %}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
COMMON = {"vocab_size": len(IDS), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 0}
LAYERS = 4  # one for each virtual stage
_ADAPTED = (".q_proj", ".o_proj", ".c_attn", ".in_proj")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_WIDTHS = {"hidden_size": 48, "intermediate_size": 40, "max_position_embeddings": 256}
_WIDTHS |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def model_folder(root, name):
    """`name` is a family, with `-fp8`, `-mxfp4`, `-other` or `-scorer` for a variant of it."""
    family, _, variant = name.partition("-")
    if (folder := root / name).exists():
        return folder
    if variant in ("fp8", "mxfp4"):
        _write_quantized(root, family, variant)
        return folder
    kind, settings = _settings(family)
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = "ImageTextToText" if "text_config" in settings else "CausalLM"
    if variant == "scorer":
        config.num_labels = 1
        config.max_position_embeddings = 1024  # it reads a tool call letter by letter
        auto = "SequenceClassification"
    torch.manual_seed(len(variant))
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    for key, tensor in model.state_dict().items():
        start = tensor if "norm" in key or "scal" in key or key.endswith(".D") else 0
        tensor.copy_(start + 0.1 * torch.randn(tensor.shape))
    if variant != "scorer":
        _teach(model)
    if family.endswith("_vl"):
        _write_processor(folder, kind)
    else:
        tokenizer = model_folder(root, "idefics3_vl")
        folder.mkdir()
        for file in _TOKENIZER:
            shutil.copy(tokenizer / file, folder)
    model.save_pretrained(folder)
    return folder


def plain_folder(root, name):
    """That model, or the copy of it that is not quantised."""
    folder = model_folder(root, name)
    return root / f"{name}-plain" if name.endswith(("-fp8", "-mxfp4")) else folder


def adapter_folder(root, name):
    """An adapter that `peft` wrote for that model, on some projections of its text layers."""
    if (folder := root / f"{name}-adapter").exists():
        return folder
    plain = plain_folder(root, name)
    (architecture,) = json.loads((plain / "config.json").read_text())["architectures"]
    model = getattr(transformers, architecture).from_pretrained(plain, dtype="float32")
    paths = [path for path, _ in model.named_modules() if "vis" not in path]
    targets = [path for path in paths if path.endswith(_ADAPTED)]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=name == "gpt2")
    adapted = peft.get_peft_model(model, config)
    for key, tensor in adapted.state_dict().items():
        if "lora_B" in key:
            tensor.normal_(std=0.01)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def _settings(family):
    """Its `model_type` and its config, from the tables of the tests that have it."""
    if family.endswith("_vl"):
        kind = family if family in megatron_vision.CONFIGS else family.removesuffix("_vl")
        settings = megatron_vision.CONFIGS[kind]
    elif family in megatron_hybrids.HYBRIDS:
        kind, settings = megatron_hybrids.HYBRIDS[family]
    elif family in megatron_published.PUBLISHED:
        kind, settings, outer = megatron_published.PUBLISHED[family]
        settings = megatron_published.SHAPE | settings
        if outer:
            settings = {
                "text_config": settings | {"model_type": kind},
                "vision_config": megatron_published.TOWER,
                "image_token_id": len(IDS),
                "tie_word_embeddings": family != "ministral3",
            }
            kind = outer
    elif family in test_megatron_generic.MODELS:
        kind, settings = family, test_megatron_generic.MODELS[family]
        nested = {"image_token_index": len(IDS)}
        settings = (nested if "text_config" in settings else test_megatron_generic.SHAPE) | settings
    else:
        tables = LLAMA_LIKE | {"gemma3_text": megatron_families.DENSE["gemma3"]}
        kind, settings = tables[family]
        settings = _WIDTHS | settings
    settings = copy.deepcopy(settings)
    text = settings.get("text_config", settings)
    text |= COMMON
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = len(IDS)
    if family not in test_megatron_generic.MODELS and "hybrid_override_pattern" not in text:
        text["num_hidden_layers"] = layers = max(LAYERS, text.get("num_hidden_layers", 0))
        if kinds := text.get("layer_types"):
            text["layer_types"] = (kinds[:1] + kinds)[-layers:]
    return kind, settings


def _teach(model):
    odds = torch.full((len(IDS),), (1 - sum(ODDS.values())) / (len(IDS) - len(ODDS)))
    odds[[IDS[word] for word in ODDS]] = torch.tensor(list(ODDS.values()))
    opening = torch.tensor([1, IDS["u"], IDS[":"], IDS["c"], 0, 1, IDS["a"], IDS[":"]])
    letters = odds * (torch.arange(len(IDS)) >= len(megatron_vision.SPECIAL))
    optimizer = torch.optim.Adam(model.parameters(), 0.03, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps := 16)
    for _ in range(steps):
        ids = torch.cat([opening, torch.multinomial(letters, 12, replacement=True)])
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, odds.expand_as(logits)).backward()
        optimizer.step()
        schedule.step()


def _write_processor(folder, kind):
    megatron_vision.make_vision_model(folder, kind)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = IDS
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    place = "<image>" if kind == "idefics3" else "<|vision_start|><|image_pad|><|vision_end|>"
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", place))


def _write_quantized(root, family, form):
    """Beside it goes `NAME-plain` with the same values, which `transformers` can load on a CPU."""
    source = model_folder(root, family)
    table = TABLES.get(family, TABLES["deepseek_v3"])
    values = megatron_published.stored_tensors(source)
    stored = {}
    torch.manual_seed(0)
    for key, weight in values.items():
        own = {key: weight}
        is_projection = "proj" in key and "model.layers" in key and weight.dim() == 2
        if form == "mxfp4" and weight.dim() == 3:
            own, values[key] = as_mxfp4(key, weight)
        elif form == "fp8" and is_projection:
            own, values[key] = as_fp8(key, weight, table["weight_block_size"])
        stored |= own
    for name, tensors in ((f"{family}-{form}-plain", values), (f"{family}-{form}", stored)):
        megatron_published.save_tensors(shutil.copytree(source, root / name), tensors)
    with_config(root / f"{family}-{form}", quantization_config=table)


def write_rows(root):
    """For each kind of algorithm a file of text, and one with pictures in most rows."""
    kinds = {
        "episodes": lambda at: {"label": "open" if at else "solved"},
        "sft": lambda at: {"completion": "cab" * (at + 1)},
        "pairs": lambda at: {"chosen": "cab" * (at + 1), "rejected": "bb"},
        "kto": lambda at: {"completion": "cab" * (at + 1), "label": at != 1},
    }
    for at in range(2):
        (root / f"{at}.png").write_bytes(megatron_vision.png(at, 16 + 8 * at, 16))
    for kind, fields in kinds.items():
        for suffix in ("", "-images"):
            rows = [{"prompt": [{"role": "user", "content": x}]} for x in ("c", "aaaaaa", "bcb")]
            rows = [row | fields(at) for at, row in enumerate(rows)]
            for at, row in enumerate(rows[:2] if suffix else ()):
                row["images"] = [f"{at}.png"]
            for part, some in (("", rows), ("-held-out", rows[1:])):
                text = "".join(json.dumps(row) + "\n" for row in some)
                (root / f"{kind}{suffix}{part}.jsonl").write_text(text)
