"""What an algorithm asks of a run."""

from dataclasses import dataclass
from typing import Literal

from rl_megatron._errors import InputError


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

    def __post_init__(self) -> None:
        if self.data not in ("episodes", "demonstrations"):
            raise InputError(f'Needs.data is "episodes" or "demonstrations", not {self.data!r}')
        if not set(self.frozen) <= {"reference", "teacher"}:
            raise InputError(f'Needs.frozen lists "reference" or "teacher", not {self.frozen!r}')
        if isinstance(self.columns, str):
            raise InputError(f"Needs.columns is a tuple of names, such as ({self.columns!r},)")
        if self.rewards and not self.samples:
            raise InputError("demonstrations have no rewards; give Needs rewards=False")

    @property
    def samples(self) -> bool:
        """Whether the run draws answers from the policy."""
        return self.data == "episodes"
