"""Which requests the engine takes, which ids it may draw, and when an answer ends."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from rl_megatron._data.sample import plain
from rl_megatron._errors import InputError, shown
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec
from rl_megatron._generate.interface import Request, StopReason


class RequestRules:
    def __init__(self, spec: ModelSpec, tokenizer: Any | None) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self.ends = end_tokens(spec, getattr(tokenizer, "eos_token_id", None))
        self.vocab_size = spec.vocab_size
        if tokenizer is not None:  # many embeddings have spare rows
            self.vocab_size = min(spec.vocab_size, 1 + max(tokenizer.get_vocab().values()))

    def checked(self, request: Request) -> Request:
        """The request in plain Python values, with each seed as a signed 64-bit number."""
        if not isinstance(request, Request):
            raise InputError(f"expected a Request, not {type(request).__name__}")
        spec = self._spec
        limit = request.max_new_tokens
        top_k = request.top_k
        prompt = _integers("prompt", request.prompt)
        seeds = _integers("seeds", request.seeds)
        stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ())
        if not prompt or not 0 <= min(prompt) <= max(prompt) < spec.vocab_size:
            raise InputError(f"a prompt needs one or more ids from 0 to {spec.vocab_size - 1}")
        if not isinstance(limit, Integral) or limit < 1:
            raise InputError(f"max_new_tokens must be 1 or more, not {shown(limit)}")
        if len(prompt) + limit > spec.context_length:
            raise InputError(
                f"a prompt of {len(prompt):,} tokens and max_new_tokens of {limit:,} do not fit "
                f"the model's context of {spec.context_length:,}"
            )
        if not isinstance(request.temperature, Real) or not 0 <= request.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {shown(request.temperature)}")
        if not isinstance(request.top_p, Real) or not 0 < request.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {shown(request.top_p)}")
        if top_k is not None and (not isinstance(top_k, Integral) or top_k < 1):
            raise InputError(f"top_k must be None, or 1 or more, not {shown(top_k)}")
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop must hold strings that are not empty, not {shown(stop)}")
        if stop and self._tokenizer is None:
            raise InputError(f"stop strings need a tokenizer, and {spec.folder} has none")
        signed = [(seed + 2**63) % 2**64 - 2**63 for seed in seeds]
        if top_k is not None and top_k >= self.vocab_size:
            top_k = None  # it keeps every id, so there is no list of them to replay
        images = spec.processor.read(request.images) if request.images else ()
        if spec.tower is not None:
            spec.processor.place(prompt, images)
        return dataclasses.replace(
            request, prompt=prompt, seeds=signed, stop=stop, top_k=top_k, images=images
        )

    def stop_reason(self, request: Request, tokens: list[int]) -> StopReason | None:
        """Why an answer ends with the last of `tokens`, which start with the prompt, if it does."""
        if tokens[-1] in self.ends:
            return "end"
        if request.stop and ends_with_stop(
            self._tokenizer, request.stop, tokens, len(request.prompt), len(tokens)
        ):
            return "stop"
        return "length" if len(tokens) - len(request.prompt) >= request.max_new_tokens else None


def keeps_ids(request: Request) -> bool:
    """Whether it draws from only some ids, so that its answers must list them."""
    return request.temperature > 0 and (request.top_p < 1 or request.top_k is not None)


def ends_with_stop(
    tokenizer: Any, stops: Sequence[str], tokens: Sequence[int], start: int, end: int
) -> bool:
    """Whether the last few ids of the answer `tokens[start:end]` spell one of the stop strings."""
    # A token has a byte or more. One more, as some tokenizers drop a leading space.
    reach = 1 + max(len(stop.encode()) for stop in stops)
    earliest = max(start, end - reach)
    # The tail may begin inside a character, which has up to 3 more bytes. A tokenizer with byte
    # fallback then spoils all the single bytes that follow it, such as a line break.
    for first in range(earliest, min(earliest + 4, end)):
        text = tokenizer.decode(tokens[first:end], clean_up_tokenization_spaces=False)
        if any(stop in text for stop in stops):
            return True
        if not text.startswith("\ufffd"):
            break
    return False


def _integers(field: str, value: object) -> list[int]:
    values = plain(value)
    if isinstance(values, list | tuple | range):
        # Each turn of an episode brings all earlier ones again, so no line here runs for each id.
        kinds = set(map(type, values))
        if all(issubclass(kind, Integral) for kind in kinds):
            return list(values if kinds == {int} else map(int, values))
    raise InputError(f"a request's {field} must be a list of integers, not {shown(value)}")
