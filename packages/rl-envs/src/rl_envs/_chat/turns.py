"""A finished conversation, as the ids that a model would have seen and sampled in an episode."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rl_envs._chat.adapting import adapted, adapted_opening
from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import without_ending
from rl_envs._chat.reasoning import REASONING_TAG, opens_reasoning
from rl_envs._chat.template import A_QUESTION, A_REPLY, Template
from rl_envs._errors import InputError, shown
from rl_envs._image import Image
from rl_envs._prompts.images import images_of
from rl_envs._prompts.messages import Message

_MARK = "\ufdd1"  # A noncharacter, so no template writes it.


@dataclass
class Passage:
    """Ids that the model sees as one sequence. `mask` is 1 for those that it is to write."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)

    def add(self, text: str, tokens: list[int], *, trained: bool = False) -> None:
        self.text += text
        self.tokens += tokens
        self.mask += [int(trained)] * len(tokens)


def passages(
    codec: Codec,
    template: Template | None,
    messages: Sequence[Message],
    trained: Mapping[int, int],
    ends: Collection[int],
) -> list[Passage]:
    """One passage, and one more for each turn at which the template rewrites those before it.

    Args:
        trained: For each turn to train on, its index in `messages`, and how many characters at
            the start of its text are only context.
        ends: The ids at which the model's sampling stops.
    """
    first, last = min(trained), max(trained)
    opening = list(messages[:first])
    replay = _Replay(codec, ends)
    if template is None or codec.is_formatted(opening, template):
        if last > 1 or messages[last].get("tool_calls"):
            raise codec.needs_template("chat messages") if template is None else _formatted()
        replay.add_plain(opening[0], template, messages[last]["content"], trained[last])
        return replay.passages

    replay.add_context(codec.text(opening, template), opening)
    history = opening = adapted_opening(template, opening)
    turns = [at for at in range(first, last + 1) if messages[at]["role"] == "assistant"]
    for at, next_turn in zip(turns, [*turns[1:], None], strict=True):
        [message] = adapted(template, [messages[at]], after=history)
        has_calls = bool(messages[at].get("tool_calls"))
        response, ending = replay.split_ending(_turn_text(template, message, has_calls))
        given = _given_size(response, messages[at]["content"], trained.get(at, 0))
        replay.add_turn(response, ending, given, trained=at in trained)
        if next_turn is None:
            break
        # An episode knows a turn only as the text that the model wrote, calls and all.
        if has_calls:
            message = {"role": "assistant", "content": response}
        codec.check_images(images_of(messages[at + 1 : next_turn]))
        observation = adapted(template, messages[at + 1 : next_turn], after=[A_REPLY])
        history = [*history, message, *observation]
        after = template.text_after(opening, response, observation) if observation else None
        if after is not None and without_ending(after, ending) != after:
            replay.add_context(replay.passages[-1].text + without_ending(after, ending), history)
        else:
            replay.add_context(template.render(history), history)
    return [passage for passage in replay.passages if any(passage.mask)]


class _Replay:
    """Builds the passages, encoding each piece apart as an episode does."""

    def __init__(self, codec: Codec, ends: Collection[int]) -> None:
        self._codec = codec
        spellings = (codec.vocabulary.decode([end], skip_special=False) for end in sorted(ends))
        any_end = "|".join(map(re.escape, filter(None, spellings))) or "(?!)"
        self._closing = re.compile(rf"({any_end})(?:\s*(?:{any_end}))*")
        self.passages = [Passage()]

    def split_ending(self, turn: str) -> tuple[str, str]:
        """The response, and its own end token. Phi's templates add a second, for the whole text."""
        closings = list(self._closing.finditer(turn))
        return (turn[: closings[-1].start()], closings[-1][1]) if closings else (turn, "")

    def add_plain(self, prompt: Message, template: Template | None, reply: str, given: int) -> None:
        """A prompt and a reply that are taken as they are written."""
        content = [prompt] if "images" in prompt else prompt["content"]
        self.passages[-1].add(prompt["content"], self._codec.encode(content, template))
        self.passages[-1].images += images_of(content)
        response, ending = self.split_ending(reply)
        if not reply.rstrip().endswith(ending):
            response, ending = reply, ""
        self.add_turn(response, ending, given, trained=True)

    def add_context(self, context: str, messages: Sequence[Message]) -> None:
        """Go on to these messages' text, from the passage so far if it starts with that."""
        if not context.startswith(self.passages[-1].text):
            self.passages.append(Passage())
        passage = self.passages[-1]
        images = images_of(messages)[len(passage.images) :]
        self._add(context[len(passage.text) :], images, trained=False)

    def add_turn(self, response: str, ending: str, given: int, *, trained: bool) -> None:
        rest = response[given:] + (ending or self._codec.tokenizer.eos_token or "")
        if not (rest and self.passages[-1].tokens):
            raise InputError("a turn of the assistant, or all that comes before it, has no token")
        if given:
            self._add(response[:given], trained=False)
        self._add(rest, trained=trained)

    def _add(self, text: str, images: Sequence[Image] = (), *, trained: bool) -> None:
        passage = self.passages[-1]
        tokens = self._codec.ids(text, images, continues=bool(passage.tokens))
        passage.add(text, tokens, trained=trained)
        passage.images += images


def _turn_text(template: Template, message: Message, has_calls: bool) -> str:
    """What the model must write after the template's prompt to make this message, and its close."""
    template.check([A_QUESTION, message])

    def rendered(reply: Message) -> str:
        return template.render([A_QUESTION, reply], reply=False)

    prompt = template.render([A_QUESTION]) if template.tools else template.shortest
    content = _less_overlap(prompt, message["content"])
    whole = rendered(message)
    if whole.startswith(prompt) and _holds(whole[len(prompt) :], content):
        return whole[len(prompt) :]
    # The template opens a new turn otherwise than a past one, as with a `<think>` that it leaves
    # out of the history, or it cuts the text. Then only the calls and the close are its own.
    head, _, close = rendered({"role": "assistant", "content": _MARK}).partition(_MARK)
    marked = rendered({**message, "content": _MARK if content else ""})
    if marked.startswith(head) and marked.endswith(close):
        turn = marked[len(head) :].replace(_MARK, content)
        # A call inside reasoning that never closes would not be run.
        is_open = has_calls and opens_reasoning(prompt) and not REASONING_TAG.search(content)
        return prompt[prompt.rfind("<") :].replace("<", "</") + turn if is_open else turn
    raise InputError(
        "the chat template writes a turn of the assistant in a way that cannot follow its own "
        f"prompt, which ends with {shown(template.reply_opening)}; see chat_template_kwargs"
    )


def _holds(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def _less_overlap(prompt: str, reply: str) -> str:
    """The reply without an opening tag, such as `<think>`, that the prompt ends with."""
    tag = prompt[prompt.rfind("<") :] if "<" in prompt else ""
    if tag.strip() and reply.startswith(tag.rstrip()):
        return reply.removeprefix(tag) if reply.startswith(tag) else reply[len(tag.rstrip()) :]
    return reply


def _given_size(response: str, content: str, given: int) -> int:
    """Where in the response the first `given` characters of the message's content end."""
    if not given:
        return 0
    rest = content[given:].rstrip()
    if (at := response.rfind(rest)) < 0:
        raise InputError("the chat template changes the completion, so its start cannot be found")
    return at


def _formatted() -> InputError:
    return InputError("a prompt that is formatted already can be followed only by one text")
