"""Calls to one server: its address, the keys, time-outs, and what a failure means."""

import functools
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from rl_clients._errors import ServerError, Unavailable

API_KEY = "RL_CLIENTS_API_KEY"
ADMIN_KEY = "RL_CLIENTS_ADMIN_KEY"

_QUICK_SECONDS = 30  # To connect, or to say whether it is alive.
_IDLE_SECONDS = 2  # Both servers hang up after 5, and a call that met that would fail.
_SHOWN_CHARACTERS = 500


class NoRoute(ServerError):
    """The server does not know the path, which an engine can often explain."""


def base_urls(urls: Sequence[str] | str) -> list[str]:
    given = [urls] if isinstance(urls, str) else urls
    checked = [_base_url(url, f"urls[{index}]") for index, url in enumerate(given)]
    if not checked:
        raise ValueError("urls is empty: give at least one server's address")
    if twice := [url for url in checked if checked.count(url) > 1]:
        raise ValueError(f"urls has {twice[0]} more than once")
    return checked


def _base_url(url: str, name: str) -> str:
    """Check an address. No error quotes it, since a mistyped one may still hold a password."""
    if not isinstance(url, str):
        raise TypeError(f"{name} must be a string, not {type(url).__name__}")
    if set(url) & set("@?#"):
        raise ValueError(f"an address must have no user, password or query; put a key in {API_KEY}")
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ValueError(f"{name} is not an address of the form http://host:port")


def _keepalive_socket(address: Any) -> socket.socket:
    """A socket with TCP keep-alive, which notices within a minute that a host lost power."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    return connection


def new_session() -> aiohttp.ClientSession:
    # No limit on connections, since each server's semaphore already bounds them.
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_keepalive_socket
    )
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


@functools.lru_cache(maxsize=64)
def _time_limit(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, sock_connect=_QUICK_SECONDS)


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{variable} has a character that an HTTP header cannot carry")
    return key


class Endpoint:
    """Makes HTTP calls to one server, and tells failures worth a retry from the others."""

    def __init__(
        self, url: str, session: aiohttp.ClientSession, timeout: float, key: str | None = None
    ) -> None:
        self.url = url
        self.timeout = timeout
        self._session = session
        sampling_key = key or _key(API_KEY)
        self._keys = {API_KEY: sampling_key, ADMIN_KEY: key or _key(ADMIN_KEY) or sampling_key}

    async def ping(self, path: str) -> Any:
        return await self.call(path, method="GET", seconds=min(self.timeout, _QUICK_SECONDS))

    async def control(self, path: str, body: object = None, seconds: float | None = None) -> Any:
        """Make a call that changes the server. It may report a failure with status 200."""
        reply = await self.call(path, body, key=ADMIN_KEY, seconds=seconds)
        if isinstance(reply, dict) and reply.get("success") is False:
            raise ServerError(f"{self.url} failed at {path}: {self.quote(to_json(reply).decode())}")
        return reply

    async def call(
        self,
        path: str,
        body: object = None,
        *,
        method: str = "POST",
        key: str = API_KEY,
        seconds: float | None = None,
    ) -> Any:
        """Return the reply's JSON, or None if it is of another type."""
        seconds = seconds or self.timeout
        headers = {"Authorization": f"Bearer {self._keys[key]}"} if self._keys[key] else {}
        data = None
        if body is not None:
            # Long lists of ids are most of a call's cost, and `json` takes several times as long.
            data = aiohttp.BytesPayload(to_json(body), content_type="application/json")
        # `from None` throughout: aiohttp's errors hold the request's headers, and so the key.
        try:
            async with self._session.request(
                method,
                self.url + path,
                data=data,
                headers=headers,
                timeout=_time_limit(seconds),
                allow_redirects=False,  # Prompts and keys go to this address alone.
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            cause = f"{type(error).__name__}: {self.quote(str(error))}"
            raise Unavailable(f"{self.url} did not answer {path} ({cause})") from None
        except TimeoutError:
            raise Unavailable(f"{self.url} did not answer {path} in {seconds:g} s") from None
        if response.status != 200:
            raise self._failure(path, key, response.status, content.decode(errors="replace"))
        try:
            return from_json(content) if response.content_type == "application/json" else None
        except ValueError:
            raise Unavailable(f"{self.url} answered {path} with broken JSON") from None

    def _failure(self, path: str, key: str, status: int, text: str) -> ServerError:
        message = f"{self.url} answered {path} with status {status}: {self.quote(text)}"
        if status in (401, 403):
            return ServerError(f"{message}. Set {key} to the server's key")
        if status == 404:
            return NoRoute(message)
        return (Unavailable if status >= 500 or status in (408, 429) else ServerError)(message)

    def quote(self, text: str) -> str:
        """A server's words, short, escaped, and without a key that it may have echoed."""
        for key in sorted(filter(None, self._keys.values()), key=len, reverse=True):
            text = text.replace(key, "***")
        return repr(text[:_SHOWN_CHARACTERS])
