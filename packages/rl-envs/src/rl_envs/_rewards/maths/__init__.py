"""The reward for mathematics: one final answer, whole, compared with the label.

Math-Verify does this with SymPy, whose work only a clock can bound, so its verdict depends on how
busy the machine is. It also reads `52_8` as 52, and `east` as a product. Here the text is
evaluated to numbers as it is read, within a counted amount of work.
"""

import json
import re
import threading
from contextlib import suppress
from typing import Any

from rl_envs._chat.conversation import Response
from rl_envs._errors import shown
from rl_envs._prompts.messages import as_messages
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards.base import BuiltInReward
from rl_envs._rewards.matching import unusable
from rl_envs._rewards.maths.compare import is_right, is_words
from rl_envs._rewards.maths.extract import answer_of_label, final_answer
from rl_envs._rewards.maths.notation import LONGEST_ANSWER

# mpmath raises and restores its context's precision inside each function.
_ONE_AT_A_TIME = threading.Lock()


class MathReward(BuiltInReward):
    def _unmet_need(self, prompt: Prompt) -> str | None:
        label = _unwrapped(prompt.label)
        if need := unusable(label, prompt):
            return need
        if not re.search(r"[^\s$]", answer_of_label(str(label))):
            return f"a label that holds an answer, not {shown(label)}"
        return None

    def _score(self, prompt: Prompt, response: Response) -> bool:
        label = answer_of_label(str(_unwrapped(prompt.label)))
        question = "\n".join(message["content"] for message in as_messages(prompt.content))
        question = question[-10 * LONGEST_ANSWER :]
        readings = final_answer(response.plain_final, question, in_words=is_words(label))
        with _ONE_AT_A_TIME:
            return any(is_right(answer, label, question) for answer in readings)


def _unwrapped(label: Any) -> Any:
    """OlympiadBench keeps its answer in a list of one, and Skywork-OR1 in that list's JSON."""
    if isinstance(label, str) and label.startswith('["'):
        with suppress(ValueError):
            label = json.loads(label)
    return label[0] if isinstance(label, list) and len(label) == 1 else label
