"""Broadcasts weights to one server's ranks, over a process group.

Each server has a group of its own, so one that dies in a broadcast holds up no other.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from rl_clients._errors import ServerError, Unavailable
from rl_clients._http import Endpoint
from rl_clients._server_side.rl_clients_nccl import nccl_settings

_LEAVE_SECONDS = 5
_GRACE_SECONDS = 5  # So that a half's own time-out, which says more, comes first.
_NCCL_SETTINGS = {"nccl_version": "NCCL", "nccl_cumem": "NCCL_CUMEM_ENABLE"}
_NCCL_HINT = ". Both sides need the same version of NCCL, and the same NCCL_CUMEM_ENABLE"
_environment_lock = threading.Lock()  # Each server's group is made in a thread of its own.

Action = Literal["join", "receive", "leave"]
# Has the server do its half of an action, with these arguments and within so many seconds.
Ask = Callable[[Action, dict[str, Any], float], Awaitable[object]]


def nccl_mismatch(http: Endpoint, theirs: Mapping[str, Any]) -> str | None:
    for key, ours in nccl_settings().items():
        if theirs.get(key, ours) != ours:
            stated = http.quote(str(theirs[key]))
            return f"{http.url} has {_NCCL_SETTINGS[key]} {stated}, and this process {ours}"
    return None


class WeightGroup:
    def __init__(self, http: Endpoint, server_ranks: int, ask: Ask, *, cuda: bool) -> None:
        self.cuda = cuda
        self._http = http
        self._ask = ask
        self._size = 1 + server_ranks
        self._name = f"rl-clients-{uuid.uuid4().hex}"
        self._timeout = timedelta(seconds=http.timeout)
        self._backend: Any = None

    async def send(self, bucket: Mapping[str, torch.Tensor]) -> None:
        tensors = list(bucket.values())
        if self._backend is None:
            await self._join(self.cuda)
        backend = self._backend

        def broadcast() -> None:
            for work in [backend.broadcast([tensor]) for tensor in tensors]:  # From rank 0.
                work.wait(self._timeout)  # With no limit, NCCL would not wait here, but later.

        description = {
            "names": list(bucket),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        # The server reads the description over HTTP, and only then joins the broadcasts.
        await self._with_server(broadcast, "receive", description)

    async def _join(self, cuda: bool) -> None:
        try:
            listener = _listen_towards(self._http.url)
        except OSError as error:
            raise Unavailable(f"found no way for {self._http.url} to call back: {error}") from None
        host, port = listener.getsockname()[:2]
        store: dist.Store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),  # Else it would listen on every interface.
        )
        # The prefixes that SGLang and then torch put on the other side's keys. Building the
        # backend directly needs no default group, and leaves torch's table of groups alone.
        for prefix in (self._name, f"{self._name}/", "cuda/" if cuda else "cpu/"):
            store = dist.PrefixStore(prefix, store)

        def connect() -> Any:
            kind: Any = dist.ProcessGroupNCCL if cuda else dist.ProcessGroupGloo
            options = kind.Options() if cuda else kind._Options()
            options._timeout = self._timeout
            if not cuda:
                options._devices = [kind.create_device(hostname=host)]
            with _without_watchdog() if cuda else contextlib.nullcontext():
                return kind(store, 0, self._size, options)

        invitation = {
            "master_address": host,
            "master_port": port,
            "rank_offset": 1,
            "world_size": self._size,
            "backend": "nccl" if cuda else "gloo",
        }
        self._backend = await self._with_server(connect, "join", invitation)

    async def _with_server(
        self, ours: Callable[[], Any], action: Action, body: dict[str, Any]
    ) -> Any:
        """Do our half of a collective while the server does its own."""
        body = body | {"group_name": self._name}
        halves = [
            asyncio.wrap_future(_in_a_thread(ours)),
            asyncio.ensure_future(self._ask(action, body, self._http.timeout)),
        ]
        broke = f"the process group with {self._http.url} broke"
        hint = _NCCL_HINT if self.cuda else ""
        try:
            # NCCL's first broadcast waits for its peers without any limit.
            async with asyncio.timeout(self._http.timeout + _GRACE_SECONDS):
                return (await asyncio.gather(*halves))[0]
        except TimeoutError:
            cause = f"it did not answer in {self._http.timeout:g} s"
            raise Unavailable(f"{broke}: {cause}{hint}") from None
        except ServerError:
            raise
        except RuntimeError as error:
            raise Unavailable(f"{broke}: {self._http.quote(str(error))}{hint}") from None
        finally:
            for half in halves:
                half.cancel()

    async def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            _in_a_thread(backend.shutdown)  # NCCL's ranks must leave at the same time.
        await self._ask("leave", {"group_name": self._name}, _LEAVE_SECONDS)


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """For making an NCCL group whose failure raises. torch's watchdog would end the process."""
    name = "TORCH_NCCL_BLOCKING_WAIT"  # A group reads it once, and there is no option for it.
    with _environment_lock:
        before = os.environ.get(name)
        os.environ[name] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before


def _listen_towards(url: str) -> socket.socket:
    """Listen on the one address of this machine by which it reaches the server."""
    host = urlsplit(url).hostname
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 if there is one.
    with socket.socket(family, kind) as route:
        route.connect(address)  # Sends nothing.
        return socket.create_server((route.getsockname()[0], 0), family=family)


def _in_a_thread(work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Run `work` in a daemon thread."""
    # Not `asyncio.to_thread`: Python joins its threads at exit, even one stuck on a dead server.
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
