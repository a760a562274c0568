"""What an algorithm asks of a run."""

from dataclasses import dataclass
from typing import Literal, get_args

from rl_megatron._errors import InputError, listed

DataKind = Literal["episodes", "demonstrations", "pairs", "labelled"]


@dataclass(frozen=True)
class Needs:
    """The data and the networks that an algorithm works with. The run provides them.

    Attributes:
        data: `"episodes"` are sampled from the policy. `"demonstrations"` are the conversations
            of `data.prompts`, whose assistant turns are the trained tokens. `"pairs"` are two
            samples for each row, the chosen one and then the rejected one. `"labelled"` ones have
            a reward of 1 for a yes, and 0 for a no.
        rewards: Whether it learns from its samples' rewards.
        frozen: `"reference"` is `reference_model`, or the policy as the run began; a KL term adds
            it. `"teacher"` is `teacher_model`.
        columns: What every row must have, to be passed on in `Sample.extra`. `"prompt"` and
            `"label"` are those of the row, whatever the file calls them.
        scorer: Whether the trained model gives one score for a sample, as a sequence classifier.
    """

    data: DataKind = "episodes"
    rewards: bool = True
    frozen: tuple[Literal["reference", "teacher"], ...] = ()
    columns: tuple[str, ...] = ()
    scorer: bool = False

    def __post_init__(self) -> None:
        if self.data not in (kinds := get_args(DataKind)):
            raise InputError(f"Needs.data is one of {listed(kinds)}, not {self.data!r}")
        if self.scorer and self.data != "pairs":
            raise InputError('a scorer learns from pairs; give Needs data="pairs"')
        if not set(self.frozen) <= {"reference", "teacher"}:
            raise InputError(f'Needs.frozen lists "reference" or "teacher", not {self.frozen!r}')
        if isinstance(self.columns, str):
            raise InputError(f"Needs.columns is a tuple of names, such as ({self.columns!r},)")
        if self.rewards and not self.samples:
            raise InputError(f"{self.data} have no rewards; give Needs rewards=False")

    @property
    def samples(self) -> bool:
        """Whether the run draws answers from the policy."""
        return self.data == "episodes"
