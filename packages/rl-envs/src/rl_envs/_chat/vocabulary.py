"""Encode and decode, keeping control tokens apart from text that merely spells one."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rl_envs._prompts.images import BREAK, has_images, with_text

_REMEMBERED_CHARACTERS = 2**21


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _safe_cuts(tokenizer: Any, template: str) -> dict[str, int]:
    """The template's special tokens that are found in a text whatever stands around them."""
    added = tokenizer.added_tokens_decoder
    spellings = "\0".join(token.content for token in added.values())
    return {
        token.content: id_
        for id_, token in added.items()
        if token.special
        and (token.content in template or id_ == tokenizer.eos_token_id)
        and not (token.normalized or token.single_word or id_ == tokenizer.unk_token_id)
        and spellings.count(token.content) == 1  # It is no part of a longer one.
    }


class Vocabulary:
    """A tokenizer, with the spellings of the tokens that only a template or a model may write."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._cleans_up = getattr(tokenizer, "clean_up_tokenization_spaces", False)
        self.end = tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder
        named = set(tokenizer.all_special_ids)
        self.special = {
            id_: token.content for id_, token in added.items() if token.special or id_ in named
        }
        # Qwen's <tool_response> is not marked special, but only the template should write it.
        of_template = {
            t.content for t in added.values() if t.content.strip() and t.content in template
        }
        self.special_spelling = _any_of(self.special.values())
        self._control_spelling = _any_of({*self.special.values(), *of_template})
        self._anchor = next(iter(self.special.values()), "")
        self._cuts = _safe_cuts(tokenizer, template) if self._backend is not None else {}
        self._cut_spelling = _any_of(self._cuts)
        self._remembered: dict[str, tuple[int, ...]] = {}
        self._remembered_size = 0
        self._anchor_size = len(self._encode(self._anchor))

    def as_text(self, value: Any) -> Any:
        """The value, with each control token in its text broken in two for `encode`."""
        if isinstance(value, str):
            return self._control_spelling.sub(self._broken, value)
        if isinstance(value, dict):
            safe = {key: self.as_text(item) for key, item in value.items()}
            if has_images(value):  # An image's mark may be spelt as a control token is.
                return with_text(safe | {"content": value["content"]}, self.as_text)
            return safe
        return list(map(self.as_text, value)) if isinstance(value, list) else value

    def as_sampled(self, text: str, tokens: Sequence[int]) -> str:
        """A response, with the special tokens broken that it spelt out of ordinary ones."""
        if not self.special_spelling.search(text):
            return text
        sampled = {self.special[token] for token in self.special.keys() & tokens}
        return self.special_spelling.sub(
            lambda m: m[0] if m[0] in sampled else self._broken(m), text
        )

    def _broken(self, match: re.Match[str]) -> str:
        return match[0][0] + BREAK + self.as_text(match[0][1:])

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """The ids of the text alone. One that `continues` another gets no leading space."""
        first, *others = text.split(BREAK)
        ids = self._continuation(first) if continues else self._encode(first)
        for piece in others:
            ids += self._continuation(piece)
        return ids

    def encode_whole(self, text: str) -> list[int]:
        """With what the tokenizer puts around a text, unless the text has that already."""
        ids = self.encode(text)
        before, after = self._around
        ids = ids if ids[: len(before)] == before else before + ids
        return ids if ids[len(ids) - len(after) :] == after else ids + after

    @functools.cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        bare = self._encode("a")
        whole = self._tokenizer.encode("a")
        start = next((at for at in range(len(whole)) if whole[at:][: len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    def _continuation(self, text: str) -> list[int]:
        # SentencePiece adds a space at the start of a text, and none after a special token.
        return self._encode(self._anchor + text)[self._anchor_size :]

    def _encode(self, text: str) -> list[int]:
        """Piece by piece, since a system prompt, the tools and earlier turns come again and again.

        A tokenizer first cuts a text at its special tokens, and encodes each piece alone. Ours
        keep the token at each end, which may take up the white space beside it.
        """
        ids: list[int] = []
        start = shared = 0
        for cut in self._cut_spelling.finditer(text):
            piece = self._piece(text[start : cut.end()])
            if piece[-1:] != (self._cuts[cut[0]],):  # It is not read as that token here.
                return self._encode_at_once(text)
            ids += piece[shared:]
            start = cut.start()
            shared = 1
        ids += self._piece(text[start:])[shared:]
        return ids

    def _piece(self, text: str) -> tuple[int, ...]:
        if (ids := self._remembered.get(text)) is None:
            if self._remembered_size > _REMEMBERED_CHARACTERS:
                self._remembered.clear()
                self._remembered_size = 0
            ids = self._remembered[text] = tuple(self._encode_at_once(text))
            self._remembered_size += len(text)
        return ids

    def _encode_at_once(self, text: str) -> list[int]:
        backend = self._backend
        if backend is None or backend.truncation or backend.padding:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # For a short text transformers' wrapper costs more than the work. Only this call of the
        # backend's leaves out each token's place in the text, which is of no use here.
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        if self._backend is not None and not self._cleans_up:
            return self._backend.decode(tokens, skip_special_tokens=skip_special)
        return self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special)
