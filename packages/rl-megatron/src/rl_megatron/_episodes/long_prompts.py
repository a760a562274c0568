"""Prompts that are too long: refused, or left out with a count."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from rl_envs import Prompt
from rl_envs.support import to_check
from rl_megatron._errors import InputError


class Subset(Sequence[Prompt]):
    """Some prompts of a file. Those of a large one are still decoded only when they are used."""

    def __init__(self, prompts: Sequence[Prompt], indices: Sequence[int]) -> None:
        self._prompts = prompts
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._prompts[self._indices[index]]


def short_enough(
    prompts: Sequence[Prompt], length: Callable[[Prompt], int], most: int, why: str, *, skip: bool
) -> tuple[Sequence[Prompt], str | None]:
    """The prompts of at most `most` tokens, and what to tell the user of the others."""
    kept = array("q")
    first = None
    for index, prompt in enumerate(prompts if skip else to_check(prompts)):
        if (tokens := length(prompt)) <= most:
            kept.append(index)
        elif first is None:
            first = f"{prompt.source}: the prompt has {tokens:,} tokens, and {why}"
            if not skip:
                raise InputError(f'{first}; data.long_prompts = "skip" leaves such prompts out')
    if first is None:
        return prompts, None
    if not kept:
        raise InputError(f"all {len(prompts):,} prompts of a file are too long. {first}")
    count = len(prompts) - len(kept)
    told = f"left out {count:,} of {len(prompts):,} prompts as too long. The first: {first}"
    return Subset(prompts, kept), told
