"""How one model's prompts become token ids, and its answers text."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from rl_envs._chat.adapting import adapted_opening, function_of
from rl_envs._chat.image_format import ImageFormat
from rl_envs._chat.reasoning import with_think_tags
from rl_envs._chat.template import A_QUESTION, A_TOOL, Template, with_date
from rl_envs._chat.vocabulary import Vocabulary
from rl_envs._errors import InputError, listed, shown
from rl_envs._image import Image
from rl_envs._prompts.images import MARK, images_of
from rl_envs._prompts.messages import Message, as_messages
from rl_envs._prompts.prompt import Prompt

# These would change what apply_chat_template returns, not what the template writes.
_NOT_FOR_TEMPLATES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "tokenize",
}

# A run must not depend on the day it starts. Llama 3's templates fall back on this one.
_DEFAULT_DATE = datetime.date(2024, 7, 26)


@dataclass(frozen=True)
class Chat:
    """A model's tokenizer and chat template, with the limits of the model.

    Attributes:
        tokenizer: A `transformers` tokenizer.
        max_length: The model's context length, in tokens.
        vocab_size: The rows of the model's embedding, if it may have fewer than the tokenizer.
        chat_template: False encodes prompts as plain text, as a model without a template does.
        chat_template_kwargs: Keywords for the template, such as `enable_thinking`.
        date: What the template's `strftime_now` sees. By default 26 July 2024, and never today.
        skip_special_tokens: False keeps special tokens in the text that rewards see.
        images: For a model that takes images.
    """

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    max_length: int
    vocab_size: int | None = None
    chat_template: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    date: datetime.date | None = None
    skip_special_tokens: bool = True
    images: ImageFormat | None = None

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that the model continues from."""
        try:
            return self._codec.encode(
                prompt.content, self._codec.template(prompt.chat_template_kwargs)
            )
        except InputError as error:
            raise InputError(f"{prompt.source}: {error}") from None

    @functools.cached_property
    def _codec(self) -> "Codec":
        return Codec(self)


def codec_of(chat: Chat) -> "Codec":
    """The chat's own, whose templates are kept. An attribute would be public."""
    return chat._codec


class Codec:
    """Encodes prompts and decodes answers, as a `Chat` describes."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.tokenizer = chat.tokenizer
        self.max_length = chat.max_length
        self.takes_images = chat.images is not None
        self.vocabulary = Vocabulary(chat.tokenizer, str(chat.tokenizer.chat_template))
        self._templates = functools.lru_cache(maxsize=256)(self._new_template)

    def template(self, options: Mapping[str, Any]) -> Template | None:
        """The template with these keywords on top of the chat's own."""
        options = {**(self._chat.chat_template_kwargs or {}), **options}
        if not (self._chat.chat_template and self.tokenizer.chat_template):
            if options.get("tools"):
                raise self.needs_template("tools")
            return None
        return self._templates(json.dumps(options, default=str))

    def _new_template(self, options_as_json: str) -> Template:
        options = json.loads(options_as_json)
        if refused := _NOT_FOR_TEMPLATES & options.keys():
            raise InputError(f"chat_template_kwargs cannot set {listed(sorted(refused))}")
        tools = options.get("tools")
        if tools and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
            raise InputError(f"tools must be a list of JSON schemas, not {shown(tools)}")
        source = self.tokenizer.get_chat_template(None, tools)
        source = with_date(source, self._chat.date or _DEFAULT_DATE)
        has_own_tools = tools and tools != [A_TOOL]
        trials = self.template({**options, "tools": [A_TOOL]}) if has_own_tools else None
        return Template(self.tokenizer, source, options, trials, of_vision_model=self.takes_images)

    def needs_template(self, what: str) -> InputError:
        cause = "chat_template is off" if self.tokenizer.chat_template else "the model has none"
        return InputError(f"{what} need a chat template, and {cause}")

    def encode(self, content: str | list[Message], template: Template | None) -> list[int]:
        if template is not None:
            return self.ids(self.text(content, template), images_of(content))
        if not isinstance(content, str):
            raise self.needs_template("images" if images_of(content) else "chat messages")
        return self.checked(self.vocabulary.encode_whole(content))

    def ids(self, text: str, images: Sequence[Image], *, continues: bool = False) -> list[int]:
        """Of text that the template wrote, with room for the images that it stands for."""
        self.check_images(images)
        if self._chat.images is not None:
            text = self._chat.images.expanded(text, images)
        return self.checked(self.vocabulary.encode(text, continues=continues))

    def check_images(self, images: Sequence[Image]) -> None:
        if len(images) > self.max_length:
            raise InputError(f"its {len(images):,} images cannot fit the model's context")
        if self._chat.images is not None:
            self._chat.images.check(images)
        elif images:
            raise InputError(
                "it has an image, and the model takes only text. If a column `image` or `images` "
                "is only for the reward, rename it"
            )

    def checked(self, tokens: list[int]) -> list[int]:
        if self._chat.vocab_size is not None and max(tokens, default=0) >= self._chat.vocab_size:
            raise InputError(f"token {max(tokens)} is outside the model's vocabulary")
        return tokens

    def is_formatted(self, content: str | list[Message], template: Template) -> bool:
        """Whether this text, alone or as the only message, went through the template already."""
        first, *others = as_messages(content)
        spelling = self.vocabulary.special_spelling
        if others or not spelling.search(first["content"]):
            return False
        # Mistral's templates write nothing to open a reply, so there the user's closing tag tells.
        opening = template.reply_opening or template.shortest.rpartition(A_QUESTION["content"])[2]
        opening = opening.strip().partition("\n")[0]
        return bool(spelling.search(opening)) and opening in first["content"]

    def text(self, content: str | list[Message], template: Template) -> str:
        """The prompt in the template, with nothing of it lost and nothing added twice."""
        start = self.tokenizer.bos_token or ""
        self.check_images(images := images_of(content))
        if self.is_formatted(content, template):
            start = start if template.shortest.startswith(start) else ""
            text = as_messages(content)[0]["content"]
            if images and self._chat.images and self._chat.images.placeholder != MARK:
                text = text.replace(MARK, "")  # it has the model's own placeholders
            text = start + text.removeprefix(start)
        else:
            messages = [self._unformatted(one, template) for one in as_messages(content)]
            messages = adapted_opening(template, messages)
            template.check(messages)
            text = template.render(messages)
        for tool in template.tools:
            if str(name := function_of(tool).get("name", "")) not in text:
                raise InputError(f"the tool {shown(name)} is missing from the formatted prompt")
        return text

    def _unformatted(self, message: Message, template: Template) -> Message:
        """The message less a beginning-of-text token. One that opens a turn itself is refused."""
        spelling = self.vocabulary.special_spelling
        if not spelling.match(text := message["content"]):
            return message
        # SmolLM2 begins a text with the token that opens each turn.
        start = self.tokenizer.bos_token or ""
        if template.shortest.startswith(start) and template.shortest.count(start) == 1:
            text = text.removeprefix(start)
        openings = spelling.findall(template.shortest.rpartition(A_QUESTION["content"])[0])
        if (first := spelling.match(text)) and first[0] in openings:
            raise InputError(
                f"a message starts with the chat template's own {shown(first[0])}, and would be "
                "formatted twice; give plain text, or a whole formatted prompt and nothing else"
            )
        return {**message, "content": text}

    def visible(self, text: str) -> str:
        """A part of a response, as rewards would see it."""
        skips = self._chat.skip_special_tokens
        return self.vocabulary.special_spelling.sub("", text) if skips else text

    def decode(self, tokens: Sequence[int]) -> tuple[str, str]:
        """The text with its special tokens, and as rewards see it."""
        whole = self.vocabulary.decode(tokens, skip_special=False)
        if self._chat.skip_special_tokens and not self.vocabulary.special.keys().isdisjoint(tokens):
            if "<|channel" in whole:
                return whole, self.visible(with_think_tags(whole))
            return whole, self.vocabulary.decode(tokens, skip_special=True)
        return whole, whole
