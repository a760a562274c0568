"""One server's life from start to end, with its restarts."""

import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rl_envs.support import supervised
from rl_megatron._files import writing

_POLL_SECONDS = 0.2
# A server is given up if it dies this often in a row, each time before it has served for a while.
_EARLY_DEATHS, _A_WHILE_SECONDS = 3, 60


class ServerProcess:
    """Keeps one server running at `url`, from a thread that is the parent of its supervisor."""

    def __init__(
        self, words: Sequence[str], environment: dict[str, str], port: socket.socket, log: Path
    ) -> None:
        self._words = words
        self._environment = environment
        self._port = port
        self._address = port.getsockname()[:2]
        host, number = self._address
        self.url = f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
        with writing(log):
            log.parent.mkdir(parents=True, exist_ok=True)
            self._log = log.open("ab", buffering=0)
        self._is_closed = threading.Event()
        # While it is false, the server's devices are the trainer's, and one that died stays dead.
        self.may_start = True
        self._thread = threading.Thread(target=self._keep_running, name="server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Return once the server, and every process that it started, is gone."""
        self._is_closed.set()
        self._thread.join()
        self._port.close()
        self._log.close()

    def _keep_running(self) -> None:
        has_ever_listened = False
        early_deaths = 0
        while not self._is_closed.is_set():
            code, served = self._run() if self.may_start else (None, None)
            has_ever_listened |= served is not None
            if code is not None:
                self._note(f"the server ended with status {code}")
                early_deaths = 0 if (served or 0) >= _A_WHILE_SECONDS else early_deaths + 1
                # A first start fails for a wrong flag or too little memory, as a second one would.
                if not has_ever_listened or early_deaths == _EARLY_DEATHS:
                    self._refuse_all(f"the server ended with status {code}, and is given up")
            self._is_closed.wait(_POLL_SECONDS)

    def _run(self) -> tuple[int | None, float | None]:
        """Its exit status unless we ended it, and for how many seconds it listened, if it did."""
        self._note(f"starting {shlex.join(self._words)}")
        since = None
        # In a session of its own, so that a signal to the run's group leaves the run time to save,
        # and a SIGKILL to that group leaves the supervisor, which ends the rest.
        with subprocess.Popen(
            supervised(self._words),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        ) as process:
            while (code := process.poll()) is None:
                is_closed = self._is_closed.wait(_POLL_SECONDS)
                # Read first: a server that is asleep by now was listening before.
                is_held = not self.may_start
                since = since or (time.monotonic() if self._is_listening() else None)
                if is_closed or (is_held and since is None):
                    process.terminate()
                    break
        return code, since and time.monotonic() - since

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection(self._address, _POLL_SECONDS):
            return True
        return False

    def _refuse_all(self, reason: str) -> None:
        """Answer in the server's place, so that ranks on any host learn at once that it is gone."""

        class Refusal(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(410)
                self.end_headers()
                self.wfile.write(reason.encode())

            do_POST = do_GET

            def log_message(self, *_: object) -> None:
                pass

        with ThreadingHTTPServer(self._address, Refusal, bind_and_activate=False) as server:
            server.socket.close()
            server.socket = self._port
            server.server_activate()
            server.timeout = _POLL_SECONDS
            while not self._is_closed.is_set():
                server.handle_request()

    def _note(self, text: str) -> None:
        with suppress(OSError):  # a full disk must not end the restarts
            self._log.write(f"[rl-megatron {time.strftime('%F %T')}] {text}\n".encode())
