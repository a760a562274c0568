"""Tell a response's final part from the reasoning before it."""

import re

_NAMES = "think|thinking|thought|reasoning|seed:think"
_OPEN = rf"<(?:{_NAMES})>|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis|<\|channel>thought"
# In gpt-oss's Harmony format, reasoning ends where the next message starts.
_HARMONY_CLOSE = r"<\|end\|><\|start\|>assistant(?:<\|channel\|>final)?|<\|channel\|>final"
_CLOSE = rf"</(?:{_NAMES})>|\[/THINK\]|<\|end_of_thought\|>|<channel\|>|{_HARMONY_CLOSE}"
REASONING_TAG = re.compile(f"(?P<open>{_OPEN})|{_CLOSE}")
_OPEN_AT_END = re.compile(rf"(?:{_OPEN})\s*$")


def opens_reasoning(context: str) -> bool:
    """Whether the template itself begins the model's reasoning, as DeepSeek-R1's does."""
    return bool(_OPEN_AT_END.search(context[-100:]))


def with_think_tags(text: str) -> str:
    """Channels as `<think>` tags. Less their special tokens, they would read "analysis...final"."""
    text = re.sub(r"<\|channel\|>analysis|<\|channel>thought", "<think>", text)
    first = text.find("<think>")
    if first >= 0:
        closed = re.sub(rf"<channel\|>|{_HARMONY_CLOSE}", "</think>", text[first:], count=1)
        text = text[:first] + closed
    return re.sub(_HARMONY_CLOSE, "", text)


def final_part(text: str, *, starts_inside: bool = False) -> str:
    """What follows the reasoning. Nothing does if the reasoning never closes."""
    tags = list(REASONING_TAG.finditer(text))
    if not tags:
        return "" if starts_inside else text
    return "" if tags[-1]["open"] else text[tags[-1].end() :]
