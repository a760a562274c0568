"""Tiny vision-language models with their processors, pictures, and `transformers`' own scores."""

import io
import json
import string

import numpy as np
import torch
import transformers
from PIL import Image as Pillow
from tokenizers import Tokenizer, decoders, models

from rl_megatron import Sample

SPECIAL = [
    *("</s>", "<s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
IDS = {word: at for at, word in enumerate([*SPECIAL, *string.ascii_letters, *"0123456789 \n.:?<>"])}
TEXT = {
    "vocab_size": len(IDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "bos_token_id": 1,
    "pad_token_id": None,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
HYBRID = {
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GRID = {
    **{"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4},
    **{"out_hidden_size": 32, "num_position_embeddings": 16},
}
TILES = {
    **{"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24},
    **{"num_attention_heads": 2, "patch_size": 4, "image_size": 16},
}
QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
CONFIGS = {
    "idefics3": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TILES,
        **{"scale_factor": 2, "image_token_id": IDS["<image>"], "pad_token_id": None},
    },
    # With 4 layers at PP 2, the third of its inner features goes to the second stage.
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": ROPE},
        "vision_config": GRID | {"deepstack_visual_indexes": [0, 1, 2]},
        "tie_word_embeddings": True,
        **QWEN_IDS,
    },
    "qwen3_5": {"text_config": TEXT | HYBRID, "vision_config": GRID, **QWEN_IDS},
    "qwen3_5_moe": {
        "text_config": TEXT | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": GRID,
        **QWEN_IDS,
    },
}
# Like SmolVLM's, it knows only lists of parts.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def make_vision_model(folder, family):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, param in model.named_parameters():
        is_gain = "norm" in key and key.endswith("weight")
        param.data = 0.2 * torch.randn(param.shape, generator=generator) + is_gain
    model.save_pretrained(folder)

    backend = Tokenizer(models.BPE(IDS, [], unk_token="?"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessor(**sizes),
            tokenizer,
            image_seq_len=4,
            chat_template=TEMPLATE.replace("IMAGE", "<image>"),
        )
    else:
        size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
        processor = transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=4, size=size),
            tokenizer,
            transformers.Qwen3VLVideoProcessor(),
            chat_template=TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
        )
    processor.save_pretrained(folder)
    return folder


def picture(seed, width=24, height=24):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Pillow.fromarray(noise)


def png(seed, width=24, height=24):
    picture(seed, width, height).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def their_inputs(processor, parts, answer=""):
    """What the model's own processor makes of a user's texts and pictures, and an answer."""
    content = [{"type": "text", "text": x} if type(x) is str else {"type": "image"} for x in parts]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True) + answer
    pictures = [part for part in parts if type(part) is not str]
    return processor(text=text, images=pictures or None, return_tensors="pt")


def their_scores(model, inputs, count):
    """The log-probabilities of the last tokens."""
    logits = model(**inputs, use_cache=False).logits[0, -count - 1 : -1]
    return logits.log_softmax(1).gather(1, inputs["input_ids"][0, -count:, None]).flatten()


def mixed_batch(folder):
    """Samples, each beside the processor's inputs. Their pictures have unlike sizes.

    The first three differ in one picture or in the answer alone, and one has only text.
    """
    processor = transformers.AutoProcessor.from_pretrained(folder)
    wide, other, tall, large = (
        picture(0, 40, 17),
        picture(1, 40, 17),
        picture(2, 9, 30),
        picture(3, 90, 70),
    )
    rows = [
        (["Look", wide, "and", tall, "What?"], "a cat"),
        (["Look", wide, "and", tall, "What?"], "a dog"),
        (["Look", other, "and", tall, "What?"], "a cat"),
        ([large, wide], "two of them"),
        (["No picture"], "none"),
    ]
    batch = []
    for parts, answer in rows:
        inputs = their_inputs(processor, parts, answer)
        images = [part for part in parts if type(part) is not str]
        batch.append(
            (Sample.unscored(inputs["input_ids"][0].tolist(), len(answer), None, images), inputs)
        )
    return batch
