"""From prompts to scored, token-exact episodes: files, chat templates, tools and rewards."""

from rl_envs._chat.chat import Chat
from rl_envs._chat.image_format import ImageFormat
from rl_envs._episode import Answer, Episode, Generate, Segment, summarize
from rl_envs._errors import InputError
from rl_envs._image import Image
from rl_envs._prompts.file import read_dataset, read_prompts
from rl_envs._prompts.prompt import Prompt
from rl_envs._runner import Runner
from rl_envs._task import Task
from rl_envs._tools.replies import Reply, read_reply
from rl_envs._tools.syntax import ToolCall

__all__ = [
    "Answer",
    "Chat",
    "Episode",
    "Generate",
    "Image",
    "ImageFormat",
    "InputError",
    "Prompt",
    "Reply",
    "Runner",
    "Segment",
    "Task",
    "ToolCall",
    "read_dataset",
    "read_prompts",
    "read_reply",
    "summarize",
]
