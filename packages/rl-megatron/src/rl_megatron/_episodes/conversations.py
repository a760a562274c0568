"""For `sft`: which turns of a file's conversations are trained on, and those turns as samples."""

from collections.abc import Sequence
from typing import Any

from rl_envs import Chat, Prompt
from rl_envs.support import (
    Codec,
    Passage,
    as_messages,
    checked_messages,
    lookup,
    passages,
    tool_schemas,
)
from rl_megatron._data.images import named, on_this_rank
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError, naming, shown

Message = dict[str, Any]

# How OpenAI, slime and Axolotl mark a turn that is only context.
_MARKS = ("weight", "step_loss_mask", "loss_mask", "train", "training")


class Conversations:
    """Makes samples in which each turn follows the very tokens that an episode would show.

    Args:
        ends: The ids at which the model's sampling stops.
        tools: A file of tools, which replace a row's own as they do in an episode.
    """

    def __init__(
        self, chat: Chat, ends: frozenset[int], tools: str | Sequence[str] | None = None
    ) -> None:
        self._codec = Codec(chat)
        self._ends = ends
        self._tools = {} if tools is None else {"tools": tool_schemas(tools)}

    def samples(self, prompt: Prompt) -> list[Sample]:
        """One, and one more for each turn at which the template rewrites those before it."""
        with naming(prompt.source):
            messages, trained = _demonstration(prompt)
            template = self._codec.template({**prompt.chat_template_kwargs, **self._tools})
            if template is None and not isinstance(prompt.content, str):
                raise self._codec.needs_template("chat messages")
            return list(
                map(_sample, passages(self._codec, template, messages, trained, self._ends))
            )

    def length(self, prompt: Prompt) -> int:
        return max(len(sample.tokens) for sample in self.samples(prompt))

    def texts(self, prompt: Prompt) -> dict[str, Any]:
        """For its row of `samples.jsonl`."""
        *before, last = whole_conversation(prompt)
        return {"prompt": named(before), "response": last["content"]}


def whole_conversation(prompt: Prompt) -> list[Message]:
    """The row's messages, followed by its `completion` or its label."""
    return _demonstration(prompt)[0]


def _sample(passage: Passage) -> Sample:
    first = passage.mask.index(1)
    end = len(passage.mask) - passage.mask[::-1].index(1)
    images = on_this_rank(passage.images)
    return Sample.unscored(passage.tokens[:end], end - first, passage.mask[first:end], images)


def _demonstration(prompt: Prompt) -> tuple[list[Message], dict[int, int]]:
    """The messages, and for each turn to train on, how many of its characters are context."""
    messages = checked_messages(as_messages(prompt.content))
    is_answered = messages[-1]["role"] == "assistant"
    answer = _as_reply(lookup(prompt.extra, "completion"))
    if not (answer or is_answered):
        answer = _as_reply(prompt.label)
    if answer[: len(messages)] == messages:  # as in preference data, which repeats the prompt
        answer = answer[len(messages) :]

    start = len(messages) if answer else 1
    given = 0
    if is_answered and answer and answer[0]["role"] == "assistant":
        # The completion goes on with the last turn, unless it is a copy of that turn.
        last = messages.pop()
        start -= 1
        if last != answer[0]:
            given = len(last["content"])
            answer[0] = {**last, **answer[0], "content": last["content"] + answer[0]["content"]}
    messages += answer
    trained = {
        at: given if at == start else 0
        for at in range(max(start, 1), len(messages))
        if messages[at]["role"] == "assistant" and _is_trained(messages[at], at)
    }
    if not trained:
        raise InputError(
            "sft has nothing to learn here: there is no turn of the assistant to train on, no "
            "completion and no label (data.label_key names another column)"
        )
    return messages, trained


def _is_trained(message: Message, at: int) -> bool:
    marks = {key: message[key] for key in _MARKS if key in message}
    for key, value in marks.items():
        if value not in (0, 1):
            raise InputError(f"message {at + 1} has the {key} {shown(value)}; it must be 0 or 1")
    return all(marks.values())


def _as_reply(answer: object) -> list[Message]:
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        return []
    if isinstance(answer, str | int | float):
        return [{"role": "assistant", "content": str(answer)}]
    if not isinstance(answer, Sequence | dict):
        raise InputError(f"the answer must be text or a list of messages, not {shown(answer)}")
    try:
        return checked_messages([answer] if isinstance(answer, dict) else answer)
    except InputError as error:
        raise InputError(f"the answer must be text or a list of messages: {error}") from None
