"""Rows of preferences as samples: pairs of answers, or answers with a yes or a no."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl_envs import Chat, Prompt
from rl_envs.support import Codec, Pair, as_messages, lookup
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._data.images import named
from rl_megatron._data.sample import Sample
from rl_megatron._episodes.conversations import Conversations, Message, whole_conversation
from rl_megatron._episodes.whole_text import whole_tokens
from rl_megatron._errors import InputError, naming, shown
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec

_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NAMED_ROWS = 5
_BESIDE_TEXT = ("tool_calls", "reasoning_content", "reasoning", "thinking")


class Pairs:
    """Makes a row's two samples: the chosen one, with a reward of 1, then the rejected one."""

    def __init__(self, chat: Chat, ends: frozenset[int], tools: Any) -> None:
        self._codec = Codec(chat)
        self._plain_codec = Codec(replace(chat, chat_template=False))
        self._chats = Conversations(chat, ends, tools=tools)
        self._texts = Conversations(replace(chat, chat_template=False), ends)

    def samples(self, prompt: Any) -> list[Sample]:
        chosen = self._sample(prompt, self._with_answer(prompt, prompt.chosen))
        rejected = self._sample(prompt, self._with_answer(prompt, prompt.rejected))
        return [replace(chosen, reward=1.0), rejected]

    def length(self, prompt: Prompt) -> int:
        return max(len(sample.tokens) for sample in self.samples(prompt))

    def texts(self, prompt: Any) -> dict[str, Any]:
        """Its fields in `samples.jsonl`."""
        sides = {"response": _text(prompt.chosen), "rejected": _text(prompt.rejected)}
        return {"prompt": named(prompt.content), **sides}

    def _with_answer(self, pair: Pair, side: str | list[Message]) -> Prompt:
        """One side, as a row of `sft` would have it."""
        content = pair.content
        if self._codec.template(pair.chat_template_kwargs) and (messages := pair.as_chat()):
            content = messages
            # HH-RLHF has rows in which the assistant speaks twice, and the side goes on that turn.
            gap = "\n\n" if messages[-1]["role"] == "assistant" else ""
            side = gap + side.strip() if isinstance(side, str) else side
        return Prompt(content, None, {"completion": side}, pair.source, pair.chat_template_kwargs)

    def _sample(self, pair: Pair, side: Prompt) -> Sample:
        return _only_sample(self._texts if pair.is_cut else self._chats, side)


class ScoredPairs(Pairs):
    """For a reward model, which reads each conversation whole, as it will when it gives rewards."""

    def _sample(self, pair: Pair, side: Prompt) -> Sample:
        codec = self._plain_codec if pair.is_cut else self._codec
        with naming(pair.source):
            tokens = whole_tokens(codec, whole_conversation(side), side.chat_template_kwargs)
        return Sample.unscored(tokens, len(tokens) - 1)


class Labelled:
    """Makes a row's sample, whose reward is 1 for a yes and 0 for a no."""

    def __init__(self, chat: Chat, ends: frozenset[int], tools: Any) -> None:
        self._chats = Conversations(chat, ends, tools=tools)

    def samples(self, prompt: Prompt) -> list[Sample]:
        reward = float(_label(prompt))
        return [replace(_only_sample(self._chats, replace(prompt, label=None)), reward=reward)]

    def length(self, prompt: Prompt) -> int:
        return len(self.samples(prompt)[0].tokens)

    def texts(self, prompt: Prompt) -> dict[str, Any]:
        """Its fields in `samples.jsonl`."""
        *before, last = whole_conversation(replace(prompt, label=None))
        return {"prompt": named(before), "response": last["content"], "label": _label(prompt)}


def preference_reader(config: RunConfig, chat: Chat, spec: ModelSpec) -> Pairs | Labelled:
    """What makes samples of the rows that the algorithm needs."""
    needs = needs_of(config.algorithm)
    kind = Labelled if needs.data == "labelled" else ScoredPairs if needs.scorer else Pairs
    return kind(chat, end_tokens(spec, chat.tokenizer.eos_token_id), config.data.tools)


def usable(prompts: Sequence[Prompt], config: RunConfig) -> tuple[Sequence[int] | None, str | None]:
    """The rows that state a preference, or `None` for all, and what to say of the others."""
    data = needs_of(config.algorithm).data
    if data not in ("pairs", "labelled"):
        return None, None
    kept = array("q")
    faults: dict[str, list[str]] = {}
    for index, prompt in enumerate(prompts):
        if fault := _fault(prompt):
            faults.setdefault(fault, []).append(prompt.source)
        else:
            kept.append(index)
    if not faults:
        return None, None
    causes = "; ".join(
        f"{len(rows):,} with {fault} ({', '.join(rows[:_NAMED_ROWS])}"
        f"{', ...' * (len(rows) > _NAMED_ROWS)})"
        for fault, rows in faults.items()
    )
    kind = "pairs" if data == "pairs" else "rows"
    if not kept:
        raise InputError(f"none of a file's {len(prompts):,} {kind} can be used: {causes}")
    return kept, f"left out {len(prompts) - len(kept):,} of {len(prompts):,} {kind}: {causes}"


def _fault(prompt: Prompt) -> str | None:
    if isinstance(prompt, Pair):
        chosen, rejected = _said(prompt.chosen), _said(prompt.rejected)
        if not (chosen and rejected):
            return "an empty side"
        return "equal sides" if chosen == rejected else None
    _label(prompt)
    answer = lookup(prompt.extra, "completion")
    if answer is None and (last := as_messages(prompt.content)[-1])["role"] == "assistant":
        answer = [last]
    return None if _said([answer] if isinstance(answer, dict) else answer) else "an empty answer"


def _said(side: Any) -> list[tuple[Any, ...]]:
    """The text, calls and reasoning of each turn that has any, to compare answers by."""
    turns = side if isinstance(side, list) else [side]
    fields = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    texts = [lookup(turn, "content", lookup(turn, "value")) for turn in fields]
    said = [
        ("" if text is None else str(text).strip(), *(lookup(turn, x) for x in _BESIDE_TEXT))
        for text, turn in zip(texts, fields, strict=True)
    ]
    return list(filter(any, said))


def _text(side: str | list[Message]) -> str:
    return side if isinstance(side, str) else "\n\n".join(turn["content"] for turn in side)


def _label(prompt: Prompt) -> bool:
    label = _LABELS.get(str(prompt.label).strip().lower().removesuffix(".0"))
    if label is None:
        raise InputError(
            f"{prompt.source}: the label must be true or false, yes or no, or 1 or 0, and is "
            f"{'missing' if prompt.label is None else shown(prompt.label)} (data.label_key names "
            "another column)"
        )
    return label


def _only_sample(conversations: Conversations, prompt: Prompt) -> Sample:
    first, *others = conversations.samples(prompt)
    if others:
        raise InputError(
            f"{prompt.source}: the answer has several turns, and the chat template rewrites the "
            "earlier ones, so they have no joint probability. Make those a part of the prompt"
        )
    return first
