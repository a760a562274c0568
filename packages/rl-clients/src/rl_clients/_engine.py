"""What the client needs from a kind of server, and the checks that all kinds share."""

import abc
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rl_clients._errors import ServerError, Unavailable
from rl_clients._http import Endpoint, NoRoute
from rl_clients._messages import Answer, Request, StopReason

if TYPE_CHECKING:
    from torch import Tensor

    from rl_clients._stream import Action, WeightGroup

# A server reports its weights' version as a label, which is ours to set. It has this one from
# before it is paused until it has passed the probe, so that no client trusts it in between.
UNCHECKED = "unchecked"

ADAPTER = "rl-clients-policy"  # The name under which a server holds the trainer's adapter.

# JSON has no NaN or infinity, so vLLM sends this in their place. No token that was really sampled
# is as unlikely.
_NOT_A_NUMBER = -9999.0


@dataclass(frozen=True)
class Requirements:
    """What the user asks of every server. See `Client` for each."""

    experts_per_token: int | None
    context_length: int | None
    float32: bool


def version_of(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() else None


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """For a call that undoes something which the server may not have done."""
    try:
        yield
    except Unavailable:
        raise
    except ServerError:
        pass


class Engine(abc.ABC):
    """Translates the client's calls into one server's HTTP routes."""

    needs: ClassVar[str]  # What the server must be, for a user whose server is something else.
    context_flags: ClassVar[str]  # The server's flags that give it a longer context.

    def __init__(self, http: Endpoint, required: Requirements) -> None:
        self.http = http
        self.url = http.url
        self.required = required
        self.context_length: int | None = None  # The server's own, once it has stated one.
        self.takes_adapters = False
        self.uses_adapter = False  # Whether requests are for the trainer's adapter.
        self._dtype: str | None = None
        self._stream_ranks = 0
        self._why_no_stream: str | None = None
        self._group: WeightGroup | None = None
        self._is_receiving = False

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

    @abc.abstractmethod
    async def load_adapter(self, folder: Path) -> None:
        """Put it in the place of any earlier one."""

    async def receive(self, bucket: "Mapping[str, Tensor]") -> None:
        """Take some of the weights over a process group."""
        from rl_clients._stream import WeightGroup

        if self._why_no_stream:
            raise ServerError(
                f"{self.url} cannot take weights over a process group: {self._why_no_stream}. "
                "Send them through a folder"
            )
        cuda = next(iter(bucket.values())).is_cuda
        if self._group is not None and self._group.cuda != cuda:  # It caught up from the host.
            await self.close()
        if self._group is None:
            if cuda and (mismatch := await self.nccl_mismatch()):
                raise ServerError(f"{mismatch}. Send the weights through a folder")
            self._group = WeightGroup(self.http, self._stream_ranks, self._ask_group, cuda=cuda)
        if not self._is_receiving:
            await self._begin_receiving()
            self._is_receiving = True
        await self._group.send(bucket)

    async def nccl_mismatch(self) -> str | None:
        """Why NCCL would not join it to this process, as far as it states its settings."""
        from rl_clients._stream import nccl_mismatch

        with self.explain_errors():
            settings = {} if self._why_no_stream else await self.nccl_settings()
            return nccl_mismatch(self.http, settings)

    @abc.abstractmethod
    async def nccl_settings(self) -> Mapping[str, Any]:
        """As `rl_clients_nccl` gives them."""

    @abc.abstractmethod
    async def _begin_receiving(self) -> None: ...

    @abc.abstractmethod
    async def _ask_group(self, action: "Action", body: dict[str, Any], seconds: float) -> None: ...

    @abc.abstractmethod
    async def resume(self) -> None:
        """Clear the prefix cache, and go on."""

    @abc.abstractmethod
    async def sleep(self) -> None:
        """Pause, move the weights to the host, and free the KV cache."""

    @abc.abstractmethod
    async def wake(self) -> None:
        """It does no harm to a server that is awake."""

    async def close(self) -> None:
        """Free whatever the server holds for this client."""
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(ServerError):
                await group.close()

    @contextlib.contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn a missing route or a malformed reply into an error that says what to run."""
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

    def check_model(self, context_length: int | None, dtype: str | None) -> None:
        """Refuse a server whose stated context or dtype is less than the user requires."""
        self.context_length = context_length
        needed = self.required.context_length
        too_short = context_length and needed and context_length < needed
        self.refuse(
            {
                f"its context of {context_length} tokens would cut answers short, since {needed} "
                f"are needed, so raise its {self.context_flags}": too_short,
            }
        )
        self._dtype = dtype
        if not self.takes_adapters:  # Else it may never get whole weights.
            self.check_takes(adapter=False)

    def check_takes(self, *, adapter: bool) -> None:
        """Refuse a server that cannot hold an adapter, or whole weights as they are required."""
        dtype = self._dtype
        too_narrow = dtype and dtype.removeprefix("torch.") not in ("float", "float32")
        self.refuse(
            {
                f"its dtype {self.http.quote(str(dtype))} would round the weights, so start it "
                "with --dtype float32": not adapter and self.required.float32 and too_narrow,
                "it takes no adapter, so start it with --enable-lora": (
                    adapter and not self.takes_adapters
                ),
            }
        )

    def token_limit(self, request: Request) -> int:
        """`max_new_tokens`, or as many as the context has room for: a server may refuse more."""
        if self.context_length is None:
            return request.max_new_tokens
        # With no room at all we ask for one token, and the server's refusal names its limit.
        return max(1, min(request.max_new_tokens, self.context_length - len(request.prompt)))

    def stop_reason(self, finish: str, matched: object) -> StopReason:
        if finish == "length":
            return "length"
        if finish == "stop":
            return "stop" if isinstance(matched, str) else "end"
        raise Unavailable(f"{self.url} ended an answer early: {self.http.quote(finish)}")

    def one_version(self, spans: Sequence[Mapping[str, Any]]) -> int | None:
        """Return the version that drew an answer, or raise if the weights changed meanwhile."""
        labels = list(dict.fromkeys(span["version"] for span in spans))
        if len(labels) > 1 or labels[0] == UNCHECKED:
            shown = self.http.quote(", ".join(map(str, labels)))
            raise Unavailable(f"{self.url} changed its weights during an answer ({shown})")
        return version_of(labels[0])

    def check_answer(self, request: Request, answer: Answer) -> None:
        """Raise for an answer that training must not see."""
        count = len(answer.tokens)
        kept = answer.kept_ids
        if not 1 <= count == len(answer.log_probs) <= request.max_new_tokens:
            raise ValueError(f"{count} tokens and {len(answer.log_probs)} log-probabilities")
        values = answer.log_probs
        if None in values or not math.isfinite(sum(values)) or min(values) <= _NOT_A_NUMBER:
            raise ServerError(
                f"{self.url} returned log-probabilities that are not finite (NaN, null or "
                f"{_NOT_A_NUMBER:g}), so it sampled from broken logits"
            )
        if answer.stop_reason == "length" and count < self.token_limit(request):
            raise ServerError(
                f"{self.url} cut an answer short, at {count} of {request.max_new_tokens} tokens "
                f"after a prompt of {len(request.prompt)}. Raise its {self.context_flags}"
            )
        if request.top_k and len(kept or ()) != count:
            raise ValueError(f"{count} tokens and {len(kept or ())} lists of kept ids")
        if answer.routed_experts is not None:
            shape = answer.routed_experts.shape
            if shape[::2] != (len(request.prompt) + count - 1, self.required.experts_per_token):
                raise ValueError(f"routed experts of shape {shape}")
