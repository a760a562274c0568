"""From a request's messages to token ids, built on the sampled ids of the replies that it repeats.

Clients send the whole conversation each time. A tree of the messages seen so far finds the last
reply of ours in it, and only what follows that reply is rendered and encoded.
"""

import functools
import hashlib
import itertools
import json
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_envs._agents.api import ChatRequest, ContextFull
from rl_envs._chat.adapting import adapted, adapted_opening
from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import is_too_long, without_ending
from rl_envs._chat.template import A_REPLY, Template
from rl_envs._chat.vocabulary import Vocabulary
from rl_envs._image import Image
from rl_envs._prompts.images import has_images, images_of, with_text
from rl_envs._prompts.messages import Message


class Context:
    """Token ids, held as a piece on top of the context before, so that turns share their prefix."""

    def __init__(
        self,
        base: "Context | None",
        tokens: list[int],
        text: str,
        images: Sequence[Image] = (),
        *,
        is_reply: bool = False,
    ) -> None:
        """`images` are those that this piece has room for."""
        self.base = base
        self.piece = tokens
        self.text = text
        self.is_reply = is_reply
        self.size: int = len(tokens) + (base.size if base else 0)
        self.images: list[Image] = [*(base.images if base else ()), *images]
        # Different images have the same ids.
        earlier = (base.digest if base else b"") + "".join(x.digest for x in images).encode()
        self.digest: bytes = hashlib.sha256(earlier + array("q", tokens).tobytes()).digest()

    def chain(self) -> list["Context"]:
        """From the first piece to this one."""
        chain = [self]
        while (base := chain[-1].base) is not None:
            chain.append(base)
        return chain[::-1]

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for context in self.chain():
            tokens += context.piece
        return tokens


@dataclass
class _Node:
    """A conversation. `turns` are our replies that read as its last message."""

    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    turns: list["Turn"] = field(default_factory=list)

    def child(self, key: Hashable) -> "_Node":
        if (node := self.children.get(key)) is None:
            node = self.children[key] = _Node()
        return node


@dataclass(frozen=True)
class EncodedRequest:
    """A request's context, and what a later request needs to build on a reply to it.

    Attributes:
        node, path: The conversation is that of `node`, and then these keys. They join the tree
            only with a reply, so a request that is refused or only counted leaves nothing.
        previous: The last reply of ours that the request repeats.
        added: The messages after that reply, as the agent sent them.
        adapted: Those, as the template is given them.
        opening: The messages before the model's first turn, likewise.
    """

    context: Context
    template: Template
    node: _Node
    path: list[Hashable]
    previous: "Turn | None"
    added: list[Message]
    adapted: list[Message]
    opening: list[Message]


@dataclass(frozen=True)
class Turn:
    """A reply as the model wrote it: its text, and the special token that closed it, if any."""

    request: EncodedRequest
    context: Context
    text: str
    ending: str
    call_ids: tuple[str, ...] = ()

    def history(self) -> list[Message]:
        turns = [self]
        while (previous := turns[-1].request.previous) is not None:
            turns.append(previous)
        return [
            message
            for turn in reversed(turns)
            for message in (*turn.request.adapted, {"role": "assistant", "content": turn.text})
        ]


class RequestEncoder:
    """Encodes the requests of one episode."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._root = _Node()

    def encode(self, request: ChatRequest, template: Template, options: str) -> EncodedRequest:
        """`options` tells this template from the same one with other tools or keywords."""
        codec = self._codec
        codec.check_images(images := images_of(request.messages))
        previous, node, start = self._find(options, request.messages)
        added = request.messages[start:]
        path = [*([] if previous else [options]), *map(_key, added)]
        if len(request.messages) >= codec.max_length:
            raise ContextFull(len(request.messages), codec.max_length)
        vocabulary = codec.vocabulary
        safe = [
            vocabulary.as_text(one) if one["role"] == "tool" else _as_text(vocabulary, one)
            for one in added
        ]
        if previous is None:
            messages = adapted_opening(template, safe)
            opening = list(itertools.takewhile(lambda m: m["role"] != "assistant", messages))
            # Some templates drop the text beside a call, as they would in deployment.
            template.check([m | {"content": ""} if "tool_calls" in m else m for m in messages])
            base, text = None, template.render(messages)
        else:
            messages = adapted(template, safe, after=[A_REPLY])
            opening = previous.request.opening
            base, text = _continued(previous, messages, template)
        if cut := self._cut_reply(options, request):
            base, text, added = cut.context, "", []
        else:
            text += _as_text(vocabulary, request.prefill)
        if is_too_long(codec, [{"content": text}]):
            # It is not encoded, so the count is the usual guess of four characters a token.
            raise ContextFull(len(text) // 4, codec.max_length)
        images = images[len(base.images) :] if base else images
        context = Context(base, codec.ids(text, images, continues=base is not None), text, images)
        return EncodedRequest(context, template, node, path, previous, added, messages, opening)

    @staticmethod
    def remember(turn: Turn, message: Message) -> None:
        """From now on, `message` after the turn's request stands for the turn's ids."""
        node = turn.request.node
        for key in (*turn.request.path, _key(message)):
            node = node.child(key)
        node.turns.append(turn)

    def _find(self, options: str, messages: list[Message]) -> tuple[Turn | None, _Node, int]:
        """The last reply of ours, its node, and the number of messages up to and with it."""
        found: tuple[Turn | None, _Node, int] = None, self._root, 0
        node = self._root.children.get(options)
        for count, message in enumerate(messages, 1):
            if node is None or (node := node.children.get(_key(message))) is None:
                break
            if node.turns:
                turn = node.turns[0]
                if len(node.turns) > 1:  # Replies that read alike may differ in their ids.
                    ids = tuple(call["id"] for call in message.get("tool_calls", ()))
                    turn = next((t for t in node.turns if t.call_ids == ids), turn)
                found = turn, node, count
        return found

    def _cut_reply(self, options: str, request: ChatRequest) -> Turn | None:
        """The unfinished reply of ours that the request's prefill is, if there is one."""
        if not request.prefill:
            return None
        messages = [*request.messages, {"role": "assistant", "content": request.prefill}]
        turn, _, count = self._find(options, messages)
        if turn is None or count < len(messages) or turn.ending:
            return None
        return turn if turn.text == _as_text(self._codec.vocabulary, request.prefill) else None


@functools.lru_cache(maxsize=64)  # An agent sends all of its tools again with every request.
def template_for(codec: Codec, of_row: str, of_request: bytes) -> tuple[Template, str]:
    """The template with both sets of keywords, which come as JSON, and a key for it."""
    options = json.loads(of_row) | _as_text(codec.vocabulary, json.loads(of_request))
    if (template := codec.template(options)) is None:
        raise codec.needs_template("agents")
    return template, json.dumps(options)


def _as_text(vocabulary: Vocabulary, value: Any) -> Any:
    """No text of an agent's may open or close a turn. It may use tags such as `<think>`."""
    if isinstance(value, str):
        return vocabulary.as_sampled(value, ())
    as_text = functools.partial(_as_text, vocabulary)
    if isinstance(value, dict) and has_images(value):
        return with_text(value, as_text)
    if isinstance(value, dict):
        return {as_text(key): as_text(item) for key, item in value.items()}
    return list(map(as_text, value)) if isinstance(value, list) else value


def _continued(
    previous: Turn, messages: Sequence[Message], template: Template
) -> tuple[Context | None, str]:
    """The context to build on, and the text that follows it."""
    if messages and all(message["role"] != "assistant" for message in messages):
        after = template.text_after(previous.request.opening, previous.text, messages)
        if after is not None:
            return previous.context, without_ending(after, previous.ending)
    # The template may rewrite earlier turns. Those that it leaves alone keep their ids.
    text = template.render([*previous.history(), *messages])
    base, size = [(None, 0), *_replies_at_start(text, previous.context)][-1]
    return base, text[size:]


def _replies_at_start(text: str, context: Context) -> Iterator[tuple[Context, int]]:
    size = 0
    for one in context.chain():
        if not text.startswith(one.text, size):
            return
        size += len(one.text)
        if one.is_reply:
            yield one, size


def _key(message: Message) -> Hashable:
    """What a message says, whatever a client did to the spacing of a reply or of its JSON."""
    if message["role"] != "assistant":
        digests = [image.digest for image in message.get("images", ())]
        return message["role"], message["content"], message.get("tool_call_id"), *digests
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = json.dumps(_whole_numbers(functions), sort_keys=True) if functions else ""
    return (
        "assistant",
        message["content"].strip(),
        message.get("reasoning_content", "").strip(),
        calls,
    )


def _whole_numbers(value: Any) -> Any:
    """JavaScript writes 1.0 again as 1."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
