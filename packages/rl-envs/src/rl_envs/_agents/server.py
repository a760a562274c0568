"""The HTTP side of the endpoint: routes, keys, limits and streams."""

import asyncio
import json
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from pydantic_core import from_json

from rl_envs._agents import anthropic_messages, chat_completions, responses
from rl_envs._agents.api import HIDDEN_KEY, MODEL, Api, ApiError, Json, get
from rl_envs._agents.call_log import CallLog
from rl_envs._errors import InputError, shown

MAX_REQUEST_BYTES = 32 * 2**20

_APIS: dict[str, Api] = {
    "chat/completions": chat_completions,
    "responses": responses,
    "messages": anthropic_messages,
    "messages/count_tokens": anthropic_messages,
}
_BACKLOG = 4096  # All of a step's agents connect while the loop is busy with the first of them.
# aiohttp's own log quotes a header that it cannot parse, and that may be a key.
_SILENT = logging.Logger(__name__, logging.CRITICAL)

FindLog = Callable[[str], CallLog | None]


@asynccontextmanager
async def listening(find_log: FindLog, host: str, port: int) -> AsyncIterator[str]:
    """Serve on the running loop, and give the base URL. `find_log` gets each request's key."""
    # An agent takes a descriptor at each end of its connection, and the usual limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def handle(request: web.Request) -> web.StreamResponse:
        return await _handle(request, find_log)

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=_SILENT, shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {shown(host)}, port {port}: {error}") from None
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        address, port = listener.getsockname()[:2]
        address = socket.gethostname() if address in ("0.0.0.0", "::") else address
        yield f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
    finally:
        await runner.cleanup()


async def _handle(request: web.Request, find_log: FindLog) -> web.StreamResponse:
    # Anthropic's clients add /v1 to a base URL and OpenAI's do not. One URL serves both.
    path = request.path.strip("/").removeprefix("v1/").removeprefix("v1/")
    api = _APIS.get(path, chat_completions)
    try:
        if "Origin" in request.headers:
            raise ApiError("web pages may not call this endpoint", 403)
        bearer = request.headers.get("Authorization", "").partition(" ")[2]
        log = find_log(bearer) or find_log(request.headers.get("X-Api-Key", ""))
        if log is None:
            raise ApiError("the key is wrong, or its episode has ended", 401, "invalid_api_key")
        if (request.method, path) == ("GET", "models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "user"}
            return web.json_response({"object": "list", "data": [model], "has_more": False})
        if request.method != "POST" or path not in _APIS:
            raise ApiError(f"there is no such route; POST to /v1/{', /v1/'.join(_APIS)}", 404)
        body = await _body(request, log.key)
        if path == "messages/count_tokens":
            await log.read_images(asked := api.parse(body, log.stored))
            context = log.encode(asked).context
            return web.json_response({"input_tokens": context.size})
        return await _complete(request, api, body, log)
    except InputError as error:
        refusal = ApiError(str(error))
    except ApiError as error:
        refusal = error
    except Exception as error:  # A fault of ours must not pass for the agent's own.
        if log is not None and not log.failure.done():
            log.failure.set_result(error)
        refusal = ApiError("the endpoint failed", 500)
    headers = {"x-should-retry": "false"}
    return web.json_response(api.error(refusal), status=refusal.status, headers=headers)


async def _body(request: web.Request, key: str) -> Json:
    too_large = ApiError(f"a request may have {MAX_REQUEST_BYTES:,} bytes", 413)
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        data = await request.read()
        # An agent's shell tool may print its environment.
        body = from_json(data.replace(key.encode(), HIDDEN_KEY.encode()) if key else data)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, ConnectionError, web.RequestPayloadError) as error:
        raise ApiError(f"the request is not valid JSON: {error}") from None
    get(body, "stream", bool, False)
    return body


async def _complete(request: web.Request, api: Api, body: Json, log: CallLog) -> web.StreamResponse:
    asked = api.parse(body, log.stored)
    await log.read_images(asked)
    retries = request.headers.get("X-Stainless-Retry-Count", "")[:9]
    call = log.call_for(asked, int(retries) if retries.isdecimal() else 0)
    call.waiters += 1
    try:
        # aiohttp cancels this handler if the client goes, and `wait` leaves the task running.
        await asyncio.wait([call.completion])
    finally:
        call.waiters -= 1
    if call.completion.cancelled() or call.completion.exception():
        raise ApiError("sampling has stopped", 500)
    completion = call.completion.result()
    if api is responses:
        log.stored[completion.id] = responses.conversation(body, asked, completion)
    result = api.response(body, completion)
    call.is_delivered |= request.transport is not None and not request.transport.is_closing()
    if not body.get("stream"):
        return web.json_response(result)
    # A generator gives an answer whole, so all of its events are ready at once.
    text = "".join(map(_event, api.events(body, result)))
    return web.Response(text=text, content_type="text/event-stream")


def _event(data: Json | str) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
