"""One episode's growing context. Within a segment, sampled ids are never encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_envs._chat.adapting import adapted, adapted_opening
from rl_envs._chat.chat import Codec
from rl_envs._chat.reasoning import final_part, opens_reasoning
from rl_envs._chat.template import A_REPLY, Template
from rl_envs._episode import Ending, Segment
from rl_envs._errors import InputError
from rl_envs._image import Image
from rl_envs._prompts.images import MARK, images_of
from rl_envs._prompts.messages import Message, as_messages

# An observation with more characters than this for each token of context is not even encoded.
_CHARACTERS_PER_TOKEN = 32
# Llama 3.1 closes a tool call with the first of these, in place of the second.
_SAME_ENDING = {"<|eom_id|>": "<|eot_id|>"}
_TAG_TOKENS = 8


@dataclass(frozen=True)
class Response:
    """One turn of the model, as text.

    Attributes:
        text: As rewards and environments see it.
        final: The part that follows any reasoning, with its special tokens but the closing one.
        plain_final: That, without special tokens.
        tokens: As sampled.
        whole: The reasoning too, with its special tokens but the closing one.
        starts_inside: Whether the template had opened the reasoning.
    """

    text: str
    final: str
    plain_final: str
    tokens: Sequence[int] = ()
    whole: str = ""
    starts_inside: bool = False


def decode_answer(codec: Codec, answer: Any, starts_inside: bool) -> tuple[Response, str]:
    """The answer as text, and the special token that it ended with, if any."""
    vocabulary = codec.vocabulary
    tokens = answer.tokens.tolist() if hasattr(answer.tokens, "tolist") else list(answer.tokens)
    last = tokens[-1] if tokens else -1
    has_ended = getattr(answer, "stop_reason", None) == "end" or last == vocabulary.end
    ending = vocabulary.special.get(last, "") if has_ended else ""
    whole, text = codec.decode(tokens[:-1] if ending else tokens)
    final = final_part(whole, starts_inside=starts_inside)
    plain_final = vocabulary.special_spelling.sub(" ", final)
    return Response(text, final, plain_final, tokens, whole, starts_inside), ending


def text_response(text: str) -> Response:
    """A response that did not come as ids."""
    final = final_part(text)
    return Response(text, final, final, whole=text)


def is_too_long(codec: Codec, messages: Sequence[Message]) -> bool:
    characters = sum(len(message["content"]) for message in messages)
    return characters > _CHARACTERS_PER_TOKEN * codec.max_length


class Conversation:
    """The ids that the model has seen in one episode, and the segments to train on."""

    def __init__(
        self,
        codec: Codec,
        template: Template | None,
        opening: str | list[Message],
        tokens: Sequence[int],
    ) -> None:
        self._codec = codec
        self._vocabulary = codec.vocabulary
        self._template = template
        self._is_formatted = template is not None and codec.is_formatted(opening, template)
        self._opening = as_messages(opening)
        if template is not None:
            self._opening = adapted_opening(template, self._opening)
        self._opening_size = len(tokens)
        self._history = list(self._opening)
        self._response = ""
        self._ending = ""  # The special token that the last response ended with, if any.
        self.context = list(tokens)
        self.images = images_of(opening)  # those that `context` has room for
        self.segments: list[Segment] = []

    @property
    def room(self) -> int:
        return self._codec.max_length - len(self.context)

    def add_answer(self, answer: Any) -> Response:
        before = self._vocabulary.decode(self.context[-_TAG_TOKENS:], skip_special=False)
        response, self._ending = decode_answer(self._codec, answer, opens_reasoning(before))
        if not self.segments or self.segments[-1].tokens is not self.context:
            self.segments.append(Segment(self.context, []))
        self.segments[-1].images[:] = self.images
        self.segments[-1].answers.append((len(self.context), answer))
        self.context += response.tokens
        body = response.tokens[:-1] if self._ending else response.tokens
        self._response = self._vocabulary.as_sampled(response.whole, body)
        return response

    def add_observation(self, observation: str | list[Message]) -> Ending | None:
        """Make the context of the next turn, or say why there is no room for one."""
        if not (self._codec.takes_images or isinstance(observation, str)):
            # In place, so that the episode's messages are what the model saw.
            observation[:] = map(without_tool_images, observation)
        if is_too_long(self._codec, as_messages(observation)):
            return "long_observation"
        if self.room < 1:
            return "context_full"
        observation = self._vocabulary.as_text(observation)
        if self._template is None:
            if not isinstance(observation, str):
                raise self._codec.needs_template("chat messages")
            return self._append(observation, ())
        messages = as_messages(observation)
        self._codec.check_images(images := images_of(messages))
        messages = adapted(self._template, messages, after=[A_REPLY])
        self.images += images
        self._history += [{"role": "assistant", "content": self._response}, *messages]
        text = self._template.text_after(self._opening, self._response, messages)
        if text is not None:
            return self._append(without_ending(text, self._ending), images)
        if self._is_formatted:
            raise InputError(
                "the chat template rewrites earlier turns, so it needs the prompt as text or "
                "messages, and this one is formatted already"
            )
        context = self._codec.ids(self._template.render(self._history), self.images)
        if len(context) >= self._codec.max_length:
            said = "".join(message["content"] for message in messages)
            return self._why_full(len(self._vocabulary.encode(said)))
        self.context = context
        return None

    def _append(self, text: str, images: Sequence[Image]) -> Ending | None:
        tokens = self._codec.ids(text, images, continues=True)
        if len(tokens) >= self.room:
            return self._why_full(len(tokens))
        self.context += tokens
        return None

    def _why_full(self, observation_size: int) -> Ending:
        could_fit = self._opening_size + observation_size < self._codec.max_length
        return "context_full" if could_fit else "long_observation"


def without_tool_images(message: Message) -> Message:
    """A model that takes only text can still use a tool that also sends images."""
    if message["role"] != "tool" or "images" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": message["content"].replace(MARK, "[image left out]")}


def without_ending(text: str, ending: str) -> str:
    """What the template writes after a response, less the end token if the model wrote that."""
    ending = _SAME_ENDING.get(ending, ending)
    is_closed = ending and text.lstrip().startswith(ending)
    return text.lstrip().removeprefix(ending) if is_closed else text
