"""The seam between the client and a kind of server."""

import abc
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rl_clients._errors import ServerError, Unavailable
from rl_clients._http import Endpoint, NoRoute
from rl_clients._messages import Answer, Request, StopReason

if TYPE_CHECKING:
    from torch import Tensor

# A server reports its weights' version as a label, which is ours to set. It has this one from
# before it is paused until it has passed the probe, so that no client trusts it in between.
UNCHECKED = "unchecked"


def version_of(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() else None


class Engine(abc.ABC):
    """One server's routes."""

    needs: ClassVar[str]  # What the server must be, for a user whose server is something else.
    streams: ClassVar[bool] = False

    def __init__(self, http: Endpoint, experts_per_token: int | None) -> None:
        self.http, self.url = http, http.url
        self.experts_per_token = experts_per_token

    @abc.abstractmethod
    async def label(self) -> str | None:
        """Return the weights' label, if the server is alive and has finished starting."""

    @abc.abstractmethod
    async def read_settings(self) -> None:
        """Refuse a server that would not sample as asked. It may be paused."""

    async def check_sampling(self) -> None:  # noqa: B027
        """Refuse what only sampling can reveal."""

    @abc.abstractmethod
    async def generate(self, request: Request) -> Answer: ...

    @abc.abstractmethod
    async def score(self, tokens: Sequence[int]) -> list[float]:
        """Return the log-probabilities of `tokens[1:]` at temperature 1."""

    @abc.abstractmethod
    async def set_label(self, label: str) -> None: ...

    @abc.abstractmethod
    async def pause(self) -> None: ...

    @abc.abstractmethod
    async def load(self, folder: Path) -> None: ...

    async def receive(self, bucket: "Mapping[str, Tensor]") -> None:
        """Take some of the weights over a process group, if the engine `streams`."""
        raise NotImplementedError

    @abc.abstractmethod
    async def resume(self) -> None:
        """Clear the prefix cache, and go on."""

    async def close(self) -> None:  # noqa: B027
        """Free whatever the server holds for this client."""

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Blame a missing route, or a reply of an unknown form, on the kind of server."""
        try:
            yield
        except NoRoute as error:
            raise ServerError(f"{error}. It must be {self.needs}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = self.http.quote(f"{type(error).__name__}: {error}")
            raise ServerError(
                f"{self.url} sent a reply of an unknown form ({cause}). It must be {self.needs}"
            ) from error

    def refuse(self, faults: Mapping[str, object]) -> None:
        """Raise for those of the faults, keyed by their descriptions, that are true."""
        if found := [text for text, present in faults.items() if present]:
            raise ServerError(f"{self.url} cannot be used for training: {'; '.join(found)}")

    def stop_reason(self, finish: str, matched: object) -> StopReason:
        if finish == "length":
            return "length"
        if finish == "stop":
            return "stop" if isinstance(matched, str) else "end"
        raise Unavailable(f"{self.url} ended an answer early: {self.http.quote(finish)}")

    def one_version(self, spans: Sequence[Mapping[str, Any]]) -> int | None:
        labels = list(dict.fromkeys(span["version"] for span in spans))
        if len(labels) > 1 or labels[0] == UNCHECKED:
            shown = self.http.quote(", ".join(map(str, labels)))
            raise Unavailable(f"{self.url} changed its weights during an answer ({shown})")
        return version_of(labels[0])

    def check_answer(self, request: Request, answer: Answer) -> None:
        count, kept = len(answer.tokens), answer.kept_ids
        if not 1 <= count == len(answer.log_probs) <= request.max_new_tokens:
            raise ValueError(f"{count} tokens and {len(answer.log_probs)} log-probabilities")
        if None in answer.log_probs or not math.isfinite(sum(answer.log_probs)):
            raise ServerError(f"{self.url} returned log-probabilities that are not finite")
        if request.top_k and len(kept or ()) != count:
            raise ValueError(f"{count} tokens and {len(kept or ())} lists of kept ids")
        if answer.routed_experts is not None:
            shape = answer.routed_experts.shape
            if shape[::2] != (len(request.prompt) + count - 1, self.experts_per_token):
                raise ValueError(f"routed experts of shape {shape}")
