"""One episode's calls of the model: their seeds, their retries, and the tree that they make."""

import asyncio
import hashlib
import inspect
import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_json

from rl_envs._agents import stops
from rl_envs._agents.api import ApiError, ChatRequest, Choice, Completion, ContextFull, as_message
from rl_envs._agents.contexts import Context, EncodedRequest, RequestEncoder, Turn, template_for
from rl_envs._calls import all_of
from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import Response, decode_answer
from rl_envs._chat.reasoning import opens_reasoning
from rl_envs._episode import Ending, Episode, Generate, Segment, check_answer, seed_of
from rl_envs._prompts.images import images_of
from rl_envs._prompts.messages import Message
from rl_envs._tools.replies import Reply, ReplyReader, reader_for


@dataclass(frozen=True)
class _Sampled:
    """One answer. `context` ends with its ids."""

    request: EncodedRequest
    context: Context
    seed: int
    answer: Any
    response: Response
    reply: Reply


@dataclass
class Call:
    """A request with all of its retries.

    Attributes:
        retries: The highest count of retries that a client has given for it.
        waiters: The connections that wait for its completion.
        is_delivered: Whether one of them was still open for it. Only then is it trained on.
    """

    completion: "asyncio.Task[Completion]" = field(init=False)
    sampled: list[_Sampled] = field(default_factory=list)
    retries: int = 0
    waiters: int = 0
    is_delivered: bool = False


class CallLog:
    """Answers an agent's requests, and keeps what was sampled.

    Args:
        place: The episode's place in the run, from which its seeds come.
        options: Keywords for the chat template, from the prompt's row.
        on_ignored: Told the name of each parameter that sampling does not follow.
        key: The episode's, which neither the model nor the logs may see.

    Attributes:
        stored: Conversations by the id of their last completion, for the Responses API.
        failure: Gets the generator's exception, which is no fault of the agent's.
    """

    def __init__(
        self,
        codec: Codec,
        generate: Generate,
        place: tuple[int, ...],
        *,
        source: str,
        options: Mapping[str, Any],
        max_new_tokens: int,
        max_calls: float,
        on_ignored: Callable[[str], None],
        key: str = "",
    ) -> None:
        self.key = key
        self._codec = codec
        self._generate = generate
        self._place = place
        self._source = source
        self._options = json.dumps(dict(options), default=str)
        self._max_new_tokens = max_new_tokens
        self._max_calls = max_calls
        self._on_ignored = on_ignored
        self._encoder = RequestEncoder(codec)
        self._calls: dict[Hashable, list[Call]] = {}
        self._under_way: set[asyncio.Task[Completion]] = set()
        self._ignored: set[str] = set()
        self._refusals: set[Ending] = set()
        self.answers_asked = 0
        self.stored: dict[str, list[Message]] = {}
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    def is_sampling(self) -> bool:
        return bool(self._under_way)

    async def read_images(self, request: ChatRequest) -> None:
        """On a thread, so that fetching or decoding one holds up no other episode."""
        if images := images_of(request.messages):
            await asyncio.to_thread(self._codec.check_images, images)

    def encode(self, request: ChatRequest) -> EncodedRequest:
        given = to_json({**request.template_options, "tools": request.tools or None})
        return self._encoder.encode(request, *template_for(self._codec, self._options, given))

    def call_for(self, request: ChatRequest, retries: int) -> Call:
        """Start sampling for the request, unless it is a retry of an earlier one."""
        try:
            encoded = self.encode(request)
            if (room := self._codec.max_length - encoded.context.size) < 1:
                raise ContextFull(encoded.context.size, self._codec.max_length)
        except ContextFull:
            self._refusals.add("context_full")
            raise
        reader = reader_for(self._codec, encoded.template, request.reads_calls)
        is_capped = (request.max_tokens or 0) > self._max_new_tokens
        for name in [*request.ignored, *["max_tokens"] * is_capped]:
            self._ignored.add(name)
            self._on_ignored(name)
        limit = min(request.max_tokens or room, self._max_new_tokens, room)
        key = encoded.context.digest, limit, request.stop, request.n, request.reads_calls
        equal = self._calls.setdefault(key, [])
        if (call := _retried(equal, retries)) is None:
            if self.answers_asked + request.n > self._max_calls:
                self._refusals.add("max_turns")
                message = f"an episode may call the model {self._max_calls} times (max_calls)"
                raise ApiError(message, code="max_calls_exceeded")
            self.answers_asked += request.n
            # Other requests have no part in a seed, so their order of arrival has none.
            place = (*self._place, _as_number(key), len(equal))
            call = Call()
            work = self._complete(call, request, encoded, reader, limit, place, equal[-1:])
            # A task of its own, which outlives a connection that breaks.
            call.completion = asyncio.create_task(work)
            self._under_way.add(call.completion)
            call.completion.add_done_callback(self._on_done)
            equal.append(call)
        call.retries = retries
        return call

    def _on_done(self, task: "asyncio.Task[Completion]") -> None:
        self._under_way.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not self.failure.done():
            self.failure.set_result(error)

    async def close(self) -> None:
        """Give up the answers that nobody waits for any more."""
        tasks = list(self._under_way)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _complete(
        self,
        call: Call,
        request: ChatRequest,
        encoded: EncodedRequest,
        reader: ReplyReader,
        limit: int,
        place: tuple[int, ...],
        earlier: list[Call],
    ) -> Completion:
        seeds = [seed_of(*place, index) for index in range(request.n)]
        draws = [self._draw(encoded.context, seed, limit, request.stop) for seed in seeds]
        answers = [await draws[0]] if request.n == 1 else await all_of(draws)
        # Of two replies that read alike, the first to be remembered is built on. So equal
        # requests finish in the order of their seeds, whichever was sampled faster.
        for one in earlier:
            await asyncio.shield(one.completion)
        choices = [
            self._choice(call, request, encoded, reader, limit, seed, answer)
            for seed, answer in zip(seeds, answers, strict=True)
        ]
        return Completion(f"{seeds[0]:014x}", encoded.context.size, choices)

    async def _draw(self, context: Context, seed: int, limit: int, stop: tuple[str, ...]) -> Any:
        generate: Any = self._generate
        takes_stop = stop and "stop" in inspect.signature(generate).parameters
        options: dict[str, Any] = {"stop": stop} if takes_stop else {}
        if context.images:
            options["images"] = tuple(context.images)
        answer = await generate(context.tokens(), seed, limit, **options)
        check_answer(answer, context.size, f"{self._source}: a call of the agent")
        return stops.until_stop(answer, stop, self._codec.vocabulary) if stop else answer

    def _choice(
        self,
        call: Call,
        request: ChatRequest,
        encoded: EncodedRequest,
        reader: ReplyReader,
        limit: int,
        seed: int,
        answer: Any,
    ) -> Choice:
        vocabulary = self._codec.vocabulary
        prompt = encoded.context
        starts_inside = opens_reasoning(prompt.text)
        response, ending = decode_answer(self._codec, answer, starts_inside)
        tokens = list(response.tokens)

        def remember(ids: list[int], whole: str, ending: str) -> tuple[Context, Reply]:
            reply = reader.with_ids(reader.read(whole, starts_inside), seed)
            text = vocabulary.as_sampled(whole, ids[:-1] if ending else ids)
            context = Context(prompt, ids, text + ending, is_reply=True)
            call_ids = tuple(one.id for one in reply.tool_calls)
            prefill = vocabulary.as_sampled(request.prefill, ())
            turn = Turn(encoded, context, prefill + text, ending, call_ids)
            self._encoder.remember(
                turn, as_message(replace(reply, text=request.prefill + reply.text))
            )
            return context, reply

        context, reply = remember(tokens, response.whole, ending)
        reason = getattr(answer, "stop_reason", None)
        is_cut = reason == "length" or (reason is None and not ending and len(tokens) >= limit)
        finish: Any = "length" if is_cut else "end"
        stop = None
        if found := stops.first_stop(response.whole, request.stop):
            # The agent never sees the stop string, so a turn that follows must not hold it.
            text = response.whole[: found[0]]
            kept, rest = stops.tokens_before(text, tokens, vocabulary)
            _, reply = remember(kept + vocabulary.encode(rest, continues=True), text, "")
            finish = "stop"
            stop = found[1]
        call.sampled.append(_Sampled(encoded, context, seed, answer, response, reply))
        return Choice(reply, "tool_calls" if reply.tool_calls else finish, stop, len(tokens))

    def fill(self, episode: Episode) -> Response | None:
        """Put the calls into the episode, and give the last reply of its longest conversation."""
        branches = self._branches()
        for branch in branches:
            answers = [(one.request.context.size, one.answer) for one in branch]
            context = branch[-1].context
            episode.segments.append(Segment(context.tokens(), answers, context.images))
            for one in branch:
                episode.messages += one.request.added
                episode.messages.append({"role": "assistant", "content": one.response.text})
                episode.tool_calls += len(one.reply.tool_calls) + len(one.reply.malformed)
                episode.tool_errors += len(one.reply.malformed)
        episode.ignored = sorted(self._ignored)
        episode.ended = max(self._refusals, default="done")
        return branches[0][-1].response if branches else None

    def _branches(self) -> list[list[_Sampled]]:
        """Chains of answers that extend each other, with each answer in one, the longest first.

        The order is that of their tokens, and never that of arrival.
        """
        calls = (call for equal in self._calls.values() for call in equal if call.is_delivered)
        unused = {one.context: one for call in calls for one in call.sampled}

        def order(one: _Sampled) -> tuple[int, bytes, int]:
            return -one.context.size, one.context.digest, one.seed

        branches = []
        for last in sorted(unused.values(), key=order):
            branch = []
            context: Context | None = last.context
            while context is not None and context in unused:
                branch.append(unused.pop(context))
                context = branch[-1].request.context.base
            if branch:
                branches.append(branch[::-1])
        return branches


def _retried(equal: list[Call], retries: int) -> Call | None:
    """The earlier call that a request repeats. `retries` is what its client says of it."""
    for call in equal:
        if not call.is_delivered and not call.waiters:
            return call
    # The client may have given up before this side could see it go.
    behind = [call for call in equal if call.retries < retries]
    return min(reversed(behind), key=lambda call: call.is_delivered, default=None)


def _as_number(key: Hashable) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest())
