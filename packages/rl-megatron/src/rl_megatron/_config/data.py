"""The `[data]` table."""

from pathlib import Path

from rl_megatron._config.section import Section


class Data(Section):
    """Where prompts come from and how answers are scored."""

    prompts: Path
    eval_prompts: Path | None = None
    prompt_key: str | None = None
    label_key: str | None = None
    reward: str = "exact"
    pattern: str | None = None
    chat_template: bool = True
    shuffle: bool = True
