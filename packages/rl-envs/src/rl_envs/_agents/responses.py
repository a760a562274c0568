"""OpenAI's Responses."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rl_envs._agents import api, chat_completions
from rl_envs._agents.api import ApiError, ChatRequest, Completion, Json, get
from rl_envs._errors import shown
from rl_envs._prompts.messages import Message

error = chat_completions.error


def parse(body: Json, stored: Mapping[str, list[Message]]) -> ChatRequest:
    for name in ("conversation", "background", "prompt"):
        if body.get(name):
            raise ApiError(f"{name!r} is not supported; send 'input', or a 'previous_response_id'")
    messages = []
    if instructions := get(body, "instructions", str, ""):
        messages.append({"role": "system", "content": instructions})
    if previous := get(body, "previous_response_id", str, ""):
        if (earlier := stored.get(previous.removeprefix("resp_"))) is None:
            raise ApiError(
                f"there is no response {shown(previous)}", code="previous_response_not_found"
            )
        messages += earlier
    if type(body.get("input")) is str:
        messages.append({"role": "user", "content": body["input"]})
    else:
        for item in get(body, "input", list):
            _add_item(messages, item)
    tools = [api.tool_schema(tool, tool, "parameters") for tool in get(body, "tools", list, [])]
    return api.chat_request(body, messages, tools, "max_output_tokens", "stop")


def conversation(body: Json, request: ChatRequest, completion: Completion) -> list[Message]:
    """What a later request gets for its `previous_response_id`. Instructions do not carry over."""
    earlier = request.messages[bool(body.get("instructions")) :]
    return [*earlier, api.as_message(completion.choices[0].reply)]


def _add_item(messages: list[Message], item: Any) -> None:
    """One turn of the model is several items: its reasoning, its text, and each of its calls."""
    kind = get(item, "type", str, "message")
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if kind == "reasoning":
        text = api.text_of(item, "content") or api.text_of(item, "summary")
        messages.append(api.assistant("", text, ()))
    elif kind == "function_call":
        fields = (get(item, name, str) for name in ("call_id", "name", "arguments"))
        turn = messages.pop() if last else api.assistant("", "", ())
        calls = [*turn.get("tool_calls", ()), api.tool_call(*fields)]
        messages.append(turn | {"tool_calls": calls})
    elif kind == "function_call_output":
        content = api.content_of(api.parts_of(item, "output"))
        messages.append({"role": "tool", **content, "tool_call_id": get(item, "call_id", str)})
    elif kind != "message":
        raise ApiError(f"an item has the type {shown(kind)}, which is not supported")
    elif (role := get(item, "role", str)) not in ("user", "system", "developer", "assistant"):
        raise ApiError(f"a message has the unknown role {shown(role)}")
    elif role == "assistant" and last and not last["content"]:
        messages[-1] = last | {"content": api.text_of(item, "content")}
    elif role == "user":
        messages.append({"role": role, **api.content_of(api.parts_of(item, "content"))})
    else:
        messages.append({"role": role, "content": api.text_of(item, "content")})


def response(body: Json, completion: Completion) -> Json:
    [choice] = completion.choices
    reply = choice.reply
    is_cut = choice.finish == "length"
    status = "incomplete" if is_cut else "completed"
    output: list[Json] = []
    if reply.reasoning:
        part: Json = {"type": "reasoning_text", "text": reply.reasoning}
        output.append(
            {"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": [part]}
        )
    if reply.text or not reply.tool_calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant"}
        output.append(message | {"status": status, "content": [part]})
    output += [
        {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments, ensure_ascii=False),
            "status": "completed",
        }
        for call in reply.tool_calls
    ]
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": 0,
        "model": body.get("model", api.MODEL),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "instructions": body.get("instructions"),
        "previous_response_id": body.get("previous_response_id"),
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "none" if body.get("tool_choice") == "none" else "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + completion.output_tokens,
        },
    }


def events(body: Json, response: Json) -> Iterator[Json | str]:
    for number, (kind, fields) in enumerate(_events(response)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": response | begun}
    yield "in_progress", {"response": response | begun}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        empty = {**item, "arguments": ""} if is_call else {**item, "content": []}
        yield "output_item.added", {"output_index": index, "item": empty}
        place = {"item_id": item["id"], "output_index": index}
        if is_call:
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | whole
        else:
            [part] = item["content"]
            place["content_index"] = 0
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
