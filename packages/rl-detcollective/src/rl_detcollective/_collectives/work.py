"""Running one collective's calls in order, now or in the background."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Work(dist.Work):
    """A call in progress. Leave its tensors alone until `wait()` or `result()` returns."""

    def __init__(
        self,
        outcome: "concurrent.futures.Future[None]",
        result: Any,
        stream: "torch.cuda.Stream | None" = None,
    ) -> None:
        super().__init__()
        self._outcome = outcome
        self._result = result
        self._stream = stream
        # Recorded now, so that a wait covers this call and none that follow on the stream.
        self._event = None if stream is None else stream.record_event()

    @classmethod
    def _issued(cls, result: Any, stream: "torch.cuda.Stream | None" = None) -> "Work":
        """A call that the host has nothing more to do for."""
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        outcome.set_result(None)
        return cls(outcome, result, stream)

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        """Block until the call is done, and raise its error. On CUDA the current stream waits.

        After a `TimeoutError` from `timeout`, the call goes on and may be waited for again.
        """
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds() or None  # torch writes "no limit" as zero
        self._outcome.result(timeout)
        if self._stream is not None and self._event is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def result(self) -> Any:
        """Wait, then give what the synchronous call would have returned."""
        self.wait()
        return self._result

    def is_completed(self) -> bool:
        return self._outcome.done() and (self._event is None or self._event.query())

    def get_future(self) -> torch.futures.Future[Any]:
        """A future of the list of output tensors, as torch's own collectives give."""
        devices: list[Any] = [] if self._stream is None else [self._stream.device]
        done: torch.futures.Future[None] = torch.futures.Future(devices=devices)

        def outputs(_: object) -> list[Tensor]:
            result = self.result()
            return [result] if isinstance(result, Tensor) else list(result)

        # Only an error raised in a callback reaches C++ callers, such as DDP, as an error.
        future = done.then(outputs)
        if self._outcome.done():
            done.set_result(None)
        else:
            # A callback may wait for a further call, so it cannot run on the thread that serves it.
            notifier = threading.Thread(target=done.set_result, args=[None])
            self._outcome.add_done_callback(lambda _: notifier.start())
        return future


class CallQueue:
    """Keeps calls in order: background ones on one CPU thread, or all on one CUDA side stream."""

    def __init__(self, device: torch.device, threaded: bool) -> None:
        self._thread = (
            concurrent.futures.ThreadPoolExecutor(1, "rl-detcollective") if threaded else None
        )
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._last: concurrent.futures.Future[None] | None = None
        self._lock = threading.RLock()

    def run(
        self, announce: Callable[[], None], move: Callable[[], None], used: Sequence[Tensor]
    ) -> None:
        if self._stream is not None:
            self.start(announce, move, used, None).wait()
            return
        with self._lock:
            # Every rank must make its calls in one order, so the background ones go first.
            self.drain()
            announce()
            move()

    def start(
        self,
        announce: Callable[[], None],
        move: Callable[[], None],
        used: Sequence[Tensor],
        result: Any,
    ) -> Work:
        def in_background() -> None:
            announce()
            move()

        with self._lock:
            if self._thread is not None:
                self._last = self._thread.submit(in_background)
                return Work(self._last, result)
            # Collectives of the group itself must be issued in program order, so from this thread.
            if self._stream is None:
                self.run(announce, move, used)
            else:
                caller = torch.cuda.current_stream(self._stream.device)
                with torch.cuda.stream(self._stream):
                    announce()  # first, so that the host does not wait for the caller's kernels
                    self._stream.wait_stream(caller)
                    for tensor in used:
                        # Or the allocator could reuse its memory while this stream still needs it.
                        tensor.record_stream(self._stream)
                    move()
            return Work._issued(result, self._stream)

    def drain(self) -> None:
        """Wait for the background calls. Their errors stay with their own `Work`."""
        with self._lock:
            if self._last is not None:
                self._last.exception()
                self._last = None

    def close(self) -> None:
        with self._lock:
            self.drain()
            if self._thread is not None:
                self._thread.shutdown()
            if self._stream is not None:
                self._stream.synchronize()
