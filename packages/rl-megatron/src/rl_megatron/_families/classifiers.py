"""Reward models and critics, as `transformers` stores them: classifiers with one label."""

import json
from dataclasses import replace
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.spec import Classifier, ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer

_CLASSES: dict[Classifier, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
}
_CALLED = {
    None: "a language model",
    "sequence": "a sequence classifier (a reward model)",
    "token": "a token classifier (a critic)",
}


def classifier_in(architecture: object) -> Classifier | None:
    return next((kind for kind, end in _CLASSES.items() if str(architecture).endswith(end)), None)


def check_kind(spec: ModelSpec, name: str, *allowed: Classifier | None) -> None:
    """Refuse a model whose head is not one of these. `None` is a language model's."""
    if spec.classifier not in allowed:
        wanted = " or ".join(_CALLED[kind] for kind in allowed)
        raise InputError(f"{name}: this is {_CALLED[spec.classifier]}, and must be {wanted}")
    if spec.classifier and spec.whole_hf.num_labels != 1:
        raise InputError(
            f"{name}: this classifier has {spec.whole_hf.num_labels} labels, and a score needs one"
        )


def as_scorer(spec: ModelSpec, *, chat_template: bool = True) -> ModelSpec:
    """The model with a head for one score a sample, which starts at zero unless it has one.

    Without `chat_template` it learns from plain text, so its folder is saved with no template.
    """
    if not chat_template:
        spec = replace(spec, side_files=_without_template(spec))
    if spec.classifier:
        return spec
    # `transformers` reads the score at the last token that is not padding. It needs that id in the
    # config to take a batch, and training must read the same token.
    tokenizer = load_tokenizer(spec)
    own, end = (tokenizer.pad_token_id, tokenizer.eos_token_id) if tokenizer else (None, None)
    candidates = own, spec.pad_token_id, end
    pad = next((x for x in candidates if x is not None and 0 <= x < spec.vocab_size), None)
    config = classifier_config(spec, "sequence")
    if config.get("text_config"):
        config["text_config"] = config["text_config"] | {"pad_token_id": pad}
    else:
        config["pad_token_id"] = pad
    return replace(spec, config=config, classifier="sequence")


def classifier_config(spec: ModelSpec, kind: Classifier) -> dict[str, Any]:
    """The model's config.json, with a head of one label in place of its own."""
    from transformers.models.auto import modeling_auto

    classes = getattr(modeling_auto, f"MODEL_FOR_{kind.upper()}_CLASSIFICATION_MAPPING_NAMES")
    # For a model that `transformers` has no classifier of. Lockstep still reads the folder.
    usual = spec.family.architecture.rsplit("For", 1)[0] + _CLASSES[kind]
    config = {key: value for key, value in spec.config.items() if key != "num_labels"}
    return config | {
        "architectures": [classes.get(spec.family.model_type, usual)],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
    }


def _without_template(spec: ModelSpec) -> dict[str, bytes]:
    files = {name: x for name, x in spec.side_files.items() if "chat_template" not in name}
    if b'"chat_template"' in files.get(name := "tokenizer_config.json", b""):
        options = json.loads(files[name])
        options.pop("chat_template", None)
        files[name] = json.dumps(options, indent=2).encode()
    return files
