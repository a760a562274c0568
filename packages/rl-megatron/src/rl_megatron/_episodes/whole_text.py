"""A finished conversation as a reward model reads it, in training and when it gives rewards."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_envs.support import Codec, adapted_opening
from rl_megatron._errors import InputError


def whole_tokens(
    codec: Codec, messages: Sequence[dict[str, Any]], options: Mapping[str, Any]
) -> list[int]:
    """The ids that `apply_chat_template` gives, or else those of the text and an end token."""
    if any("images" in message for message in messages):
        raise InputError("it has an image, and a reward model reads only text")
    template = codec.template(options)
    if template is not None and not codec.is_formatted(list(messages[:1]), template):
        messages = adapted_opening(template, messages)
        template.check(messages)
        return codec.checked(codec.vocabulary.encode(template.render(messages, reply=False)))
    if len(messages) > 2:
        raise codec.needs_template("chat messages")
    text = "".join(message["content"] for message in messages)
    end = codec.tokenizer.eos_token or ""
    text = text if text.rstrip().endswith(end) else text + end
    return codec.checked(codec.vocabulary.encode_whole(text))
