"""Serve a model on the routes that agents train through. It needs the `agents` extra."""

import asyncio
import hmac
import ipaddress
import itertools
import math
from collections.abc import Callable
from typing import NoReturn

from rl_envs._agents.call_log import CallLog
from rl_envs._agents.player import check_endpoint, warning_once
from rl_envs._chat.chat import Chat, Codec
from rl_envs._episode import Generate
from rl_envs._errors import InputError, shown

__all__ = ["serve"]

# No episode ever ends here, so replies are forgotten after this many, to bound the memory.
_REMEMBERED = 4096


async def serve(
    chat: Chat,
    generate: Generate,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    seed: int = 0,
    max_new_tokens: int = 256,
    on_ready: Callable[[str], object] = print,
) -> NoReturn:
    """Answer requests until this is cancelled, or `generate` raises.

    Args:
        port: 0 takes a free one.
        api_key: Without one any key will do, and `host` must be a loopback address.
        on_ready: Gets the base URL once it listens.
    """
    codec = Codec(chat)
    check_endpoint(codec)
    if not api_key and not _is_loopback(host):
        raise InputError(f"other machines could reach {shown(host)}, so it needs a key")
    from rl_envs._agents.server import listening

    failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
    warn = warning_once()
    numbers = itertools.count()

    def new_log() -> CallLog:
        log = CallLog(
            codec,
            generate,
            (seed, next(numbers)),
            source="the endpoint",
            options={},
            max_new_tokens=max_new_tokens,
            max_calls=math.inf,
            on_ignored=warn,
        )
        log.failure = failure
        return log

    log = new_log()

    def find_log(key: str) -> CallLog | None:
        nonlocal log
        if api_key and not hmac.compare_digest(key.encode(errors="replace"), api_key.encode()):
            return None
        if log.answers_asked >= _REMEMBERED:
            stored = log.stored  # The same one, since requests under way will add to it.
            for old in list(stored)[:-_REMEMBERED]:
                del stored[old]
            log = new_log()
            log.stored = stored
        return log

    try:
        async with listening(find_log, host, port) as url:
            on_ready(url)
            raise await failure
    finally:
        await log.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
