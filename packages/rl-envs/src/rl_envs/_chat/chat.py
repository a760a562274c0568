"""How one model's prompts become token ids, and its answers text."""

import datetime
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from rl_envs._chat.template import Template, with_date
from rl_envs._chat.vocabulary import Vocabulary
from rl_envs._errors import InputError, listed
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

_log = logging.getLogger(__name__)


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
    """

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    max_length: int
    vocab_size: int | None = None
    chat_template: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    date: datetime.date | None = None
    skip_special_tokens: bool = True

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


class Codec:
    """Does what a `Chat` describes."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self.tokenizer, self.max_length = chat, chat.tokenizer, chat.max_length
        self.vocabulary = Vocabulary(chat.tokenizer, str(chat.tokenizer.chat_template))
        self._templates = functools.lru_cache(maxsize=256)(self._new_template)
        self._has_warned = False

    def template(self, options: Mapping[str, Any]) -> Template | None:
        """The template with these keywords on top of the chat's own."""
        options = {**(self._chat.chat_template_kwargs or {}), **options}
        if not (self._chat.chat_template and self.tokenizer.chat_template):
            return None
        return self._templates(json.dumps(options, default=str))

    def _new_template(self, options_as_json: str) -> Template:
        options = json.loads(options_as_json)
        if refused := _NOT_FOR_TEMPLATES & options.keys():
            raise InputError(f"chat_template_kwargs cannot set {listed(sorted(refused))}")
        source = self.tokenizer.get_chat_template(None, options.get("tools"))
        return Template(self.tokenizer, with_date(source, self._chat.date or _DEFAULT_DATE), options)

    def needs_template(self, what: str) -> InputError:
        cause = "chat_template is off" if self.tokenizer.chat_template else "the model has none"
        return InputError(f"{what} need a chat template, and {cause}")

    def encode(self, content: str | list[Message], template: Template | None) -> list[int]:
        if template is not None:
            return self.checked(self.vocabulary.encode(self._text(content, template)))
        if not isinstance(content, str):
            raise self.needs_template("chat messages")
        return self.checked(self.vocabulary.encode_whole(content))

    def checked(self, tokens: list[int]) -> list[int]:
        if self._chat.vocab_size is not None and max(tokens, default=0) >= self._chat.vocab_size:
            raise InputError(f"token {max(tokens)} is outside the model's vocabulary")
        return tokens

    def is_formatted(self, content: str | list[Message], template: Template) -> bool:
        """Whether this text has been through the template before it was saved."""
        if not isinstance(content, str) or not self.vocabulary.special_spelling.search(content):
            return False
        opening = template.reply_opening.strip().partition("\n")[0]
        return bool(self.vocabulary.special_spelling.search(opening)) and opening in content

    def _text(self, content: str | list[Message], template: Template) -> str:
        """The prompt in the template, less whatever of the template it has already."""
        spelling = self.vocabulary.special_spelling
        if not isinstance(content, str) or not spelling.search(content):
            return template.render(as_messages(content))
        start = self.tokenizer.bos_token or ""
        start = start if template.shortest.startswith(start) else ""
        if self.is_formatted(content, template):
            return start + content.removeprefix(start)
        if not spelling.search(content.removeprefix(start)):
            content = content.removeprefix(start)
        elif not self._has_warned:
            self._has_warned = True
            _log.warning(
                "A prompt holds special tokens, and is put in the chat template all the same. "
                "If the prompts are formatted already, set chat_template to false."
            )
        return template.render(as_messages(content))

    def decode(self, tokens: Sequence[int]) -> tuple[str, str]:
        """The text with its special tokens, and as rewards see it."""
        whole = self.vocabulary.decode(tokens, skip_special=False)
        if self._chat.skip_special_tokens and not self.vocabulary.special.keys().isdisjoint(tokens):
            return whole, self.vocabulary.decode(tokens, skip_special=True)
        return whole, whole
