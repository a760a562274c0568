"""A request and its completion, in the one form to which each API is translated."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from rl_envs._errors import shown
from rl_envs._image import Image, from_base64, is_url
from rl_envs._prompts.images import IMAGE_PARTS, from_parts
from rl_envs._prompts.messages import Message
from rl_envs._tools.replies import Reply

Json = dict[str, Any]

MODEL = "policy"
HIDDEN_KEY = "[the key]"
MAX_CHOICES = 128
MAX_STOPS = 64

_REQUIRED: Any = object()
_KINDS = {str: "text", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
# What a generator does not take from an agent, each with the values that ask for nothing.
_NOT_FOLLOWED: dict[str, tuple[Any, ...]] = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "seed": (),
    "min_p": (0,),
    "min_tokens": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none", {"type": "auto"}, {"type": "none"}),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "output_config": ({},),
    "reasoning_effort": (),
    "reasoning": ({},),
    "thinking": (),
    "truncation": ("disabled",),
}


class ApiError(Exception):
    """A request is refused. The client raises its own exception for the status."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ContextFull(ApiError):
    """Agents look for these words to know when to summarize, so both vendors' are here."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit - 1} maximum. This model's maximum "
            f"context length is {limit} tokens, and the input exceeds the context window.",
            code="context_length_exceeded",
        )


@dataclass
class ChatRequest:
    """What a request asks of the model.

    Attributes:
        prefill: The start of the reply, which the model continues.
        ignored: The parameters that were given, and that sampling does not follow.
    """

    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    reads_calls: bool = True
    template_options: Json = field(default_factory=dict)
    prefill: str = ""
    n: int = 1
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    ignored: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    """One reply. `stop` is the stop string that ended it, if one did."""

    reply: Reply
    finish: Literal["end", "stop", "length", "tool_calls"]
    stop: str | None
    tokens: int


@dataclass(frozen=True)
class Completion:
    """All the replies to one request."""

    id: str
    prompt_tokens: int
    choices: Sequence[Choice]

    @property
    def output_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)


class Api(Protocol):
    """A module that translates one API. `stored` has earlier conversations by completion id."""

    def parse(self, body: Json, stored: Mapping[str, list[Message]]) -> ChatRequest: ...

    def response(self, body: Json, completion: Completion) -> Json: ...

    def events(self, body: Json, response: Json) -> Iterable[Json | str]: ...

    def error(self, error: ApiError) -> Json: ...


def get(parent: Any, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A field of a request's JSON. Null counts as absent."""
    if type(parent) is not dict:
        raise ApiError(f"expected an object with {name!r}, not {shown(parent)}")
    value = parent.get(name)
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise ApiError(f"{name!r} must be {_KINDS[kind]}, not {shown(value)}")
    return value


def parts_of(parent: Json, name: str) -> list[Any]:
    """Content, which is text or a list of parts."""
    if type(text := parent.get(name)) is str:
        return [{"type": "text", "text": text}]
    return get(parent, name, list, [])


def text_of(parent: Json, name: str) -> str:
    if type(text := parent.get(name)) is str:
        return text
    return joined(parts_of(parent, name))


def joined(parts: Iterable[Any]) -> str:
    if "images" in (fields := content_of(parts)):
        raise ApiError("only a user's message or a tool's result may hold an image")
    return fields["content"]


def content_of(parts: Iterable[Any]) -> Message:
    """A message's `content`, and its `images` if it has any."""
    return from_parts(map(_part, parts), "\n")


def _part(part: Any) -> str | Image:
    if (kind := get(part, "type", str)).endswith("text"):
        return get(part, "text", str)
    if kind not in IMAGE_PARTS:
        raise ApiError(
            f"only text and images can be trained on, and a part has the type {shown(kind)}"
        )
    # Never a path: a request must not make us read this machine's files.
    source = part.get("image_url") or part.get("source")
    if type(source) is dict and type(source.get("data")) is str:
        return Image(from_base64(source["data"]))
    url = source.get("url") if type(source) is dict else source
    if type(url) is not str or not is_url(url):
        raise ApiError(f"an image must be given in base64 or as a URL, not as {shown(url)}")
    return Image(url)


def assistant(text: str, reasoning: str, calls: Sequence[Json]) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message


def as_message(reply: Reply) -> Message:
    """The reply as it comes back in an agent's next request."""
    calls = [tool_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
    return assistant(reply.text, reply.reasoning, calls)


def tool_call(id_: str, name: str, arguments: str | Json) -> Json:
    """Templates take the arguments as an object, where OpenAI's APIs have JSON text."""
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments or "{}")
        except ValueError as error:
            raise ApiError(f"the arguments of the call {shown(name)}: {error}") from None
    if not isinstance(arguments, dict):
        raise ApiError(f"the arguments of the call {shown(name)} are not a JSON object")
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_schema(tool: Json, fields: Json, parameters: str) -> Json:
    """One form for all the APIs, so that the model reads the same text through each."""
    if (kind := get(tool, "type", str, "function")) != "function" and parameters not in fields:
        raise ApiError(f"only functions can be tools here, and one has the type {shown(kind)}")
    schema = get(fields, parameters, dict, None) or {"type": "object", "properties": {}}
    get(schema, "properties", dict, None)
    function = {"name": get(fields, "name", str)}
    function["description"] = get(fields, "description", str, "")
    return {"type": "function", "function": function | {"parameters": schema}}


def chat_request(
    body: Json, messages: list[Message], tools: list[Json], limit: str, stop: str
) -> ChatRequest:
    """Add what the APIs have in common. `limit` and `stop` are this one's names for those."""
    if not messages:
        raise ApiError("the request has no message")
    stops = [body[stop]] if type(body.get(stop)) is str else get(body, stop, list, [])
    if len(stops) > MAX_STOPS or not all(type(one) is str and one for one in stops):
        raise ApiError(f"{stop!r} takes up to {MAX_STOPS} strings that are not empty")
    if (max_tokens := get(body, limit, int, None)) is not None and max_tokens < 1:
        raise ApiError(f"{limit!r} must be 1 or more, not {max_tokens}")
    return ChatRequest(
        messages,
        tools,
        reads_calls=body.get("tool_choice") not in ("none", {"type": "none"}),
        template_options=get(body, "chat_template_kwargs", dict, {}),
        stop=tuple(stops),
        max_tokens=max_tokens,
        ignored=list(_ignored(body)),
    )


def _ignored(body: Json) -> Iterator[str]:
    for name in _NOT_FOLLOWED.keys() & body.keys():
        if body[name] is not None and body[name] not in _NOT_FOLLOWED[name]:
            yield name
