"""A model's tokenizer, and the other small files that lie beside its weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec

# Only these are carried into an export, which gets published: a folder may hold secrets too.
SIDE_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template.json", "*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.model.v[0-9]"),
    *("*.tiktoken", "additional_chat_templates/*.jinja"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
    *("README.md", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
)


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Read once, so that the folder may be edited or removed while a run goes on."""
    paths = sorted(path for pattern in SIDE_FILES for path in folder.glob(pattern))
    try:
        return {str(x.relative_to(folder)): x.read_bytes() for x in paths if x.is_file()}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def has_tokenizer(spec: ModelSpec) -> bool:
    return bool(spec.side_files.keys() & {"tokenizer.json", "tokenizer_config.json"})


def load_tokenizer(spec: ModelSpec) -> Any | None:
    """`None` if the folder had none, as `step` needs none."""
    if not has_tokenizer(spec):
        return None
    from transformers import AutoTokenizer

    # transformers reads a tokenizer only from a folder.
    with tempfile.TemporaryDirectory(prefix="rl-megatron-") as copy:
        files = {**spec.side_files, "config.json": json.dumps(spec.config).encode()}
        if "tokenizer.json" in files:
            # Wherever vLLM has brought mistral-common, this would give a tokenizer of another kind.
            files.pop("tekken.json", None)
        for name, content in files.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            Path(copy, name).write_bytes(content)
        try:
            tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
            if spec.tower is not None and (stored := files.get("chat_template.json")):
                # An older folder has the processor's template there, and it alone may know images.
                tokenizer.chat_template = json.loads(stored)["chat_template"]
        except Exception as error:  # transformers raises many unrelated types
            cause = str(error).replace(copy, str(spec.folder))
            raise InputError(f"--model {spec.folder}: cannot load its tokenizer: {cause}") from None
    tokenizer.name_or_path = str(spec.folder)
    return tokenizer
