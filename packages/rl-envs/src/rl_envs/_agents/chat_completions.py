"""OpenAI's Chat Completions."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rl_envs._agents import api
from rl_envs._agents.api import ApiError, ChatRequest, Choice, Completion, Json, get
from rl_envs._errors import shown
from rl_envs._prompts.messages import Message


def parse(body: Json, stored: Mapping[str, list[Message]]) -> ChatRequest:
    if body.get("functions"):
        raise ApiError("'functions' is not supported; use 'tools'")
    messages = list(map(_message, get(body, "messages", list)))
    tools = [
        api.tool_schema(tool, get(tool, "function", dict, {}), "parameters")
        for tool in get(body, "tools", list, [])
    ]
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    request = api.chat_request(body, messages, tools, limit, "stop")
    request.n = get(body, "n", int, 1)
    if not 1 <= request.n <= api.MAX_CHOICES:
        raise ApiError(f"'n' must be from 1 to {api.MAX_CHOICES}, not {request.n}")
    get(body, "stream_options", dict, None)
    return request


def _message(given: Any) -> Message:
    # Every request repeats the whole conversation, so the commonest form takes a short way.
    is_plain = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    if is_plain and given.get("role") in ("user", "assistant", "system"):
        return given
    role = get(given, "role", str)
    if role in ("user", "tool"):
        message = {"role": role, **api.content_of(api.parts_of(given, "content"))}
        if role == "tool":
            message["tool_call_id"] = get(given, "tool_call_id", str, "")
        return message
    text = api.text_of(given, "content")
    if role in ("system", "developer"):
        return {"role": role, "content": text}
    if role != "assistant":
        raise ApiError(f"a message has the unknown role {shown(role)}")
    calls = []
    for call in get(given, "tool_calls", list, ()):
        function = get(call, "function", dict)
        name = get(function, "name", str)
        calls.append(api.tool_call(get(call, "id", str, ""), name, function.get("arguments") or ""))
    reasoning = get(given, "reasoning_content", str, "") or get(given, "reasoning", str, "")
    return api.assistant(text, reasoning, calls)


def response(body: Json, completion: Completion) -> Json:
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": "chat.completion",
        "created": 0,  # Nothing that an agent reads may depend on the clock.
        "model": body.get("model", api.MODEL),
        "choices": [_choice(*numbered) for numbered in enumerate(completion.choices)],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.output_tokens,
            "total_tokens": completion.prompt_tokens + completion.output_tokens,
        },
    }


def _choice(index: int, choice: Choice) -> Json:
    reply = choice.reply
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call in reply.tool_calls
    ]
    message = api.assistant(reply.text, reply.reasoning, calls)
    if calls and not reply.text:
        message["content"] = None
    finish = "stop" if choice.finish == "end" else choice.finish
    return {"index": index, "message": message, "finish_reason": finish, "logprobs": None}


def events(body: Json, response: Json) -> Iterator[Json | str]:
    chunk = {name: response[name] for name in ("id", "created", "model")}
    chunk["object"] = "chat.completion.chunk"
    for choice in response["choices"]:
        rest = dict(choice["message"])
        calls = rest.pop("tool_calls", ())
        deltas = [{"role": rest.pop("role")}]
        deltas += [{name: rest[name]} for name in ("reasoning_content", "content") if name in rest]
        deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(calls)]
        for delta in [*deltas, {}]:
            finish = None if delta else choice["finish_reason"]
            part = {"index": choice["index"], "delta": delta, "finish_reason": finish}
            yield chunk | {"choices": [part]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield chunk | {"choices": [], "usage": response["usage"]}
    yield "[DONE]"


def error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
