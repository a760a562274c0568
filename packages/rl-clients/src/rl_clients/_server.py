"""One server, and the checks that it passes before it is given work."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rl_clients._engine import UNCHECKED, Engine, version_of
from rl_clients._errors import ServerError, Unavailable
from rl_clients._messages import Answer, Probe, Request
from rl_clients._weights import Bucket, checked_buckets


@dataclass(eq=False)
class TargetWeights:
    """What the servers should hold.

    Attributes:
        version: None accepts whatever they have.
        is_sender: This client sends them, so it trusts no label that it did not set itself.
        folder: Where a server that comes back can load them, unless they were streamed.
        copies: What such a server is sent instead, if the caller has kept the buckets.
    """

    version: int | None = None
    is_sender: bool = False
    folder: Path | None = None
    probe: Probe | None = None
    is_adapter: bool = False
    copies: Iterable[Bucket] | None = None

    @property
    def can_be_sent_again(self) -> bool:
        return self.folder is not None or self.copies is not None


class Server:
    """One server's load and health, and the steps of its weight update."""

    def __init__(self, engine: Engine, max_concurrency: int) -> None:
        self.engine = engine
        self.url = engine.url
        self.slots = asyncio.Semaphore(max_concurrency)
        self.changing = asyncio.Lock()  # Held while it is checked or updated.
        self.requests = 0  # Running, or waiting for a slot.
        self.last_chosen = 0
        self.serving = False
        self.reachable = False
        self.is_asleep = False
        self.failure: ServerError | None = None
        self.failed_loads = 0  # Of the current weights, since it was last out of reach.
        self._loaded: TargetWeights | None = None

    @property
    def refused(self) -> bool:
        """Whether it has a fault that waiting will not mend."""
        return self.failure is not None and not isinstance(self.failure, Unavailable)

    async def generate(self, request: Request, version: int | None) -> Answer:
        with self.engine.explain_errors():
            try:
                answer = await self.engine.generate(request)
            except ServerError as error:
                # One that has restarted unnoticed refuses a request for the adapter that it lost.
                is_suspect = self.engine.uses_adapter and not isinstance(error, Unavailable)
                if is_suspect and version_of(await self.engine.label()) != version:
                    raise Unavailable(f"{self.url} no longer has version {version}") from None
                raise
            self.engine.check_answer(request, answer)
        if version is not None and answer.version != version:
            raise Unavailable(f"{self.url} answered with version {answer.version}, not {version}")
        return answer

    def holds(self, weights: TargetWeights, label: str | None) -> bool:
        if weights.version is None:
            return label != UNCHECKED
        trusted = self._loaded is weights or not weights.is_sender
        return trusted and version_of(label) == weights.version

    async def begin_update(self, weights: TargetWeights) -> None:
        label = await self.engine.label()
        if self._loaded is None or version_of(label) != self._loaded.version:
            await self.engine.close()  # It restarted, or its last update broke off.
        self._loaded = None
        await self.engine.read_settings()
        self.engine.check_takes(adapter=weights.is_adapter)
        await self.engine.set_label(UNCHECKED)
        await self.engine.pause()

    async def finish_update(self, weights: TargetWeights) -> None:
        await self.engine.resume()
        await self.verify(weights)
        # Last, since other ranks' clients trust the server as soon as they see the version.
        await self.engine.set_label(str(weights.version))
        self._loaded = weights

    async def load(self, weights: TargetWeights) -> None:
        """A whole update of this server alone, from the folder or the copies."""
        await self.begin_update(weights)
        if weights.folder is None:
            for bucket in checked_buckets(iter(weights.copies or ())):
                await self.engine.receive(bucket)
        elif weights.is_adapter:
            await self.engine.load_adapter(weights.folder)
        else:
            await self.engine.load(weights.folder)
        await self.finish_update(weights)

    async def sleep(self) -> None:
        self.is_asleep = True
        await self.engine.sleep()

    async def wake(self) -> None:
        if self.is_asleep:
            await self.engine.wake()
            self.is_asleep = False

    async def verify(self, weights: TargetWeights) -> None:
        await self.engine.check_sampling()
        if weights.probe is not None:
            await self.compare(weights.probe)

    async def compare(self, probe: Probe) -> float:
        """Return the mean distance of its log-probabilities from the probe's, if that is small."""
        scores = [math.nan if x is None else x for x in await self.engine.score(probe.tokens)]
        gaps = [abs(x - y) for x, y in zip(scores, probe.log_probs, strict=True)]
        gap = sum(gaps) / len(gaps)
        if not gap <= probe.tolerance:  # So that NaN fails too.
            raise ServerError(
                f"{self.url} does not have the trainer's model: its log-probabilities differ by "
                f"{gap:.3g} on average, and {probe.tolerance:g} is allowed. It serves another "
                "model, has loaded only some of the weights, or computes at a lower precision"
            )
        return gap
