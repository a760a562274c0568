"""A request's prompt as the model's input sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from rl_megatron._generate.interface import Request
from rl_megatron._generate.step import Ints
from rl_megatron._learner.network import Network


class PromptInput(NamedTuple):
    """What the engine must know of a prompt beside its ids.

    Attributes:
        keys: int64. The prefix cache and the drafts know each token by its key. That of a text
            token is its id, and any other is negative.
        positions: `[axes, tokens]`, if they are not the tokens' indices. Drawn tokens go on from
            the highest, on every axis.
        media: Comes with each piece of the prompt that a step computes.
    """

    keys: Ints
    positions: Ints | None = None
    media: Any = None


def read_prompts(
    network: Network, requests: Sequence[Request], group: dist.ProcessGroup
) -> list[PromptInput]:
    """The ranks of a model group, which `group` has, call this together on the same requests."""
    return [PromptInput(np.array(request.prompt, np.int64)) for request in requests]
