"""What an algorithm asks of a run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Needs:
    """The data and the networks that an algorithm works with. The run provides them.

    Attributes:
        data: `"episodes"` are sampled from the policy. `"demonstrations"` are the conversations
            of `data.prompts`, whose assistant turns are the trained tokens.
        rewards: Whether it learns from its samples' rewards.
        frozen: `"reference"` is `reference_model`, or the policy as the run began; a KL term adds
            it. `"teacher"` is `teacher_model`.
        columns: What every row must have, to be passed on in `Sample.extra`. `"prompt"` and
            `"label"` are those of the row, whatever the file calls them.
    """

    data: Literal["episodes", "demonstrations"] = "episodes"
    rewards: bool = True
    frozen: tuple[Literal["reference", "teacher"], ...] = ()
    columns: tuple[str, ...] = ()

    @property
    def samples(self) -> bool:
        """Whether the run draws answers from the policy."""
        return self.data == "episodes"
