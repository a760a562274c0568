"""For a trainer's other inputs, such as rollouts or a loss: the readers and loader used here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_envs._agents.supervisor import supervised
from rl_envs._calls import all_of, outside_any_loop
from rl_envs._chat.adapting import adapted_opening
from rl_envs._chat.chat import Codec
from rl_envs._chat.reasoning import REASONING_TAG
from rl_envs._chat.turns import Passage, passages
from rl_envs._errors import described, escaped, listed, shown, suggestion
from rl_envs._files.columns import canonical, check_distinct, lookup
from rl_envs._files.dataset_rows import dataset_revision
from rl_envs._files.finding import find_files
from rl_envs._files.json_rows import JsonRows
from rl_envs._files.parquet_rows import ParquetRows
from rl_envs._files.reading import UserFile, read_file
from rl_envs._files.rows import Row
from rl_envs._prompts.images import IMAGE_COLUMNS, MARK, as_image
from rl_envs._prompts.messages import as_messages, checked_messages
from rl_envs._prompts.pairs import Pair, read_dataset_pairs, read_pairs
from rl_envs._prompts.sequences import joined, to_check
from rl_envs._prompts.writing import with_column
from rl_envs._tools.formats import CALL_TAGS
from rl_envs._tools.toolbox import Toolbox
from rl_envs._user_code import Loader, load_named
from rl_envs._watchdog import in_user_code

__all__ = [
    "CALL_TAGS",
    "IMAGE_COLUMNS",
    "MARK",
    "REASONING_TAG",
    "Codec",
    "JsonRows",
    "Pair",
    "ParquetRows",
    "Passage",
    "Row",
    "UserFile",
    "adapted_opening",
    "all_of",
    "as_image",
    "as_messages",
    "canonical",
    "check_distinct",
    "checked_messages",
    "dataset_revision",
    "described",
    "escaped",
    "find_files",
    "in_user_code",
    "joined",
    "listed",
    "load_named",
    "lookup",
    "outside_any_loop",
    "passages",
    "read_dataset_pairs",
    "read_file",
    "read_pairs",
    "shown",
    "suggestion",
    "supervised",
    "to_check",
    "tool_schemas",
    "with_column",
]


def tool_schemas(tools: str | Sequence[str]) -> list[dict[str, Any]]:
    """The schemas that episodes show the model for this file of tools."""
    return Toolbox(tools, Loader(Path())).schemas
