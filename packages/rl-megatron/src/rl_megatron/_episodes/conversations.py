"""For `sft`: the assistant's turns of a file's conversations, as samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_envs import Chat, Prompt
from rl_envs.support import Codec, as_messages, lookup
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError, shown

Message = dict[str, Any]


@dataclass
class _Sequence:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)

    def add(self, text: str, tokens: list[int], trained: int) -> None:
        self.text += text
        self.tokens += tokens
        self.mask += [1] * trained + [0] * (len(tokens) - trained)

    def sample(self) -> Sample:
        first, end = self.mask.index(1), len(self.mask) - self.mask[::-1].index(1)
        return Sample.unscored(self.tokens[:end], end - first, self.mask[first:end])


class Conversations:
    """Each turn is trained after the very tokens that the model would be prompted with."""

    def __init__(self, chat: Chat, ends: frozenset[int]) -> None:
        self._codec, self._ends = Codec(chat), ends

    def samples(self, prompt: Prompt) -> list[Sample]:
        """One, and one more for each turn at which the template rewrites those before it."""
        try:
            return [sequence.sample() for sequence in self._sequences(prompt)]
        except InputError as error:
            raise InputError(f"{prompt.source}: {error}") from None

    def length(self, prompt: Prompt) -> int:
        return max(len(sample.tokens) for sample in self.samples(prompt))

    def _sequences(self, prompt: Prompt) -> list[_Sequence]:
        codec, messages = self._codec, whole_conversation(prompt)
        template = codec.template(prompt.chat_template_kwargs)
        if template is None or isinstance(prompt.content, str):
            # Plain text, or a prompt that may have been through the template already.
            opening = codec.encode(prompt.content, template)
            if template is None or codec.is_formatted(prompt.content, template):
                only = _Sequence(tokens=opening, mask=[0] * len(opening))
                self._add_turn(only, messages[-1]["content"])
                return [only]
        sequences = [_Sequence()]
        for at in (at for at in range(1, len(messages)) if messages[at]["role"] == "assistant"):
            before = template.render(messages[:at])
            after = template.render(messages[: at + 1], reply=False)
            if not before.startswith(sequences[-1].text):
                sequences.append(_Sequence())
            sequence = sequences[-1]
            added = before.removeprefix(sequence.text)
            sequence.add(added, codec.vocabulary.encode(added, continues=bool(sequence.text)), 0)
            if after.startswith(before):
                self._add_turn(sequence, after.removeprefix(before))
            else:  # as where the template opens the reasoning, and leaves it out of past turns
                self._add_turn(sequence, _less_overlap(before, messages[at]["content"]))
        for sequence in sequences:
            codec.checked(sequence.tokens)
        return sequences

    def _add_turn(self, sequence: _Sequence, text: str) -> None:
        """The model learns to end its turn, but not what the template writes after that."""
        tokenizer = self._codec.tokenizer
        tokens = self._codec.checked(self._codec.vocabulary.encode(text, continues=True))
        trained = max((at + 1 for at, token in enumerate(tokens) if token in self._ends), default=0)
        if not trained and tokenizer.eos_token_id is not None:
            text, tokens = text + tokenizer.eos_token, [*tokens, tokenizer.eos_token_id]
        if not (tokens and sequence.tokens):
            raise InputError("a turn of the assistant, or all that comes before it, has no token")
        sequence.add(text, tokens, trained or len(tokens))


def whole_conversation(prompt: Prompt) -> list[Message]:
    """Unless the assistant has the last word, the row's `completion` or its label is its answer."""
    messages = as_messages(prompt.content)
    if messages[-1]["role"] != "assistant":
        completion = lookup(prompt.extra, "completion")
        messages = [*messages, *_as_reply(prompt.label if completion is None else completion)]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise InputError(
            "sft has nothing to learn here: there is no turn of the assistant, no completion and "
            "no label (data.label_key names another column)"
        )
    return messages


def _as_reply(answer: object) -> list[Message]:
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        return []
    if isinstance(answer, str | int | float):
        return [{"role": "assistant", "content": str(answer)}]
    if isinstance(answer, Sequence) and all(
        isinstance(one, Mapping) and all(isinstance(one.get(k), str) for k in ("role", "content"))
        for one in answer
    ):
        return [{key: value for key, value in one.items() if value is not None} for one in answer]
    raise InputError(f"the answer must be text or a list of messages, not {shown(answer)}")


def _less_overlap(before: str, reply: str) -> str:
    """The reply without an opening tag, such as `<think>`, that the prompt ends with."""
    tag = before[before.rfind("<") :] if "<" in before else ""
    if tag.strip() and reply.startswith(tag.rstrip()):
        return reply.removeprefix(tag) if reply.startswith(tag) else reply[len(tag.rstrip()) :]
    return reply
