"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rl_envs._agents import api
from rl_envs._agents.api import ApiError, ChatRequest, Completion, Json, get
from rl_envs._errors import shown
from rl_envs._prompts.messages import Message

_STOP_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "tool_calls": "tool_use",
}
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


def parse(body: Json, stored: Mapping[str, list[Message]]) -> ChatRequest:
    system = api.text_of(body, "system")
    messages = [{"role": "system", "content": system}] if system else []
    for given in get(body, "messages", list):
        messages += _messages(given)
    prefill = ""
    if messages and messages[-1]["role"] == "assistant" and len(messages[-1]) == 2:
        prefill = messages.pop()["content"]
    tools = [api.tool_schema(tool, tool, "input_schema") for tool in get(body, "tools", list, [])]
    request = api.chat_request(body, messages, tools, "max_tokens", "stop_sequences")
    request.prefill = prefill
    return request


def _messages(given: Any) -> Iterator[Message]:
    """A tool's result is a block of a user's message here, and a message in templates."""
    if (role := get(given, "role", str)) not in ("user", "assistant", "system"):
        raise ApiError(f"a message has the unknown role {shown(role)}")
    texts = []
    reasoning = ""
    calls = []
    blocks = api.parts_of(given, "content")
    for block in blocks:
        kind = get(block, "type", str)
        if role == "assistant" and kind == "thinking":
            reasoning += get(block, "thinking", str)
        elif role == "assistant" and kind == "tool_use":
            name = get(block, "name", str)
            calls.append(api.tool_call(get(block, "id", str), name, get(block, "input", dict)))
        elif role == "user" and kind == "tool_result":
            content = api.content_of(api.parts_of(block, "content"))
            yield {"role": "tool", **content, "tool_call_id": get(block, "tool_use_id", str)}
        else:
            texts.append(block)
    if role == "assistant":
        yield api.assistant(api.joined(texts), reasoning, calls)
    elif texts or not blocks:
        yield {"role": role, **api.content_of(texts)}


def response(body: Json, completion: Completion) -> Json:
    [choice] = completion.choices
    reply = choice.reply
    content: list[Json] = []
    if reply.reasoning:
        content.append(
            {"type": "thinking", "thinking": reply.reasoning, "signature": completion.id}
        )
    # Agents read `content[0].text`, which an untrained model's empty reply must not break.
    if reply.text or not reply.tool_calls:
        content.append({"type": "text", "text": reply.text})
    content += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in reply.tool_calls
    ]
    return {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", api.MODEL),
        "content": content,
        "stop_reason": _STOP_REASONS[choice.finish],
        "stop_sequence": choice.stop if choice.finish == "stop" else None,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": choice.tokens},
    }


def events(body: Json, response: Json) -> Iterator[Json | str]:
    ending = {name: response[name] for name in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": response["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": response | dict.fromkeys(ending) | begun}
    for index, block in enumerate(response["content"]):
        empty: Json
        if block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
    yield {"type": "message_stop"}


def error(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
