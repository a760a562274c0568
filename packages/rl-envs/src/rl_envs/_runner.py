"""Play a prompt's episodes side by side, and score them."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from rl_envs._agents.player import AgentPlayer
from rl_envs._calls import Caller, all_of
from rl_envs._chat.chat import Chat, Codec
from rl_envs._chat.conversation import Conversation, Response, is_too_long
from rl_envs._chat.template import Template
from rl_envs._episode import Ending, Episode, Generate, check_answer, env_seeds, seed_of
from rl_envs._errors import CallError, InputError
from rl_envs._loaded_task import record_fault
from rl_envs._prompts.images import images_of
from rl_envs._prompts.messages import Message, as_messages
from rl_envs._prompts.prompt import Prompt
from rl_envs._prompts.sequences import to_check
from rl_envs._rewards.base import Attempt
from rl_envs._sessions import EnvSession, Session, ToolSession, is_async_env
from rl_envs._task import CONCURRENCY, TIMEOUT, Task, loaded
from rl_envs._tools.formats import ToolFormat

_UNSEEN_CHARACTERS = 20_000
_UNSEEN_MESSAGES = 100

# Plays one episode from its start, with this source of answers.
PlayEpisode = Callable[[Generate], Awaitable[None]]


@dataclass(frozen=True)
class _Opening:
    """What a prompt's episodes start from. It has no tokens if the environment may replace it."""

    template: Template | None
    content: str | list[Message]
    tokens: list[int] | None


class Runner:
    """Turns prompts into scored episodes, given an async function that continues token ids.

    Args:
        seed: With a prompt's count, an episode's index and the turn, it decides each answer's seed.
        max_new_tokens: For each turn.
        max_calls: The answers that an agent may ask for in one episode, in place of `max_turns`.
        host: The address on which agents' endpoint listens.
        timeout: Seconds for one call of a reward, a tool or an environment, and for an agent's
            whole run less its waits for the model.
        on_error: `stop` raises `InputError` if such a call fails or times out. `skip` leaves that
            episode without a reward. A tool's exception is neither: it goes back to the model.
        concurrency: The most agents, environments, episodes with tools and async rewards under
            way at once.
        main_thread: If the event loop is on another thread, an executor whose work the main
            thread does. Plain rewards are submitted to it.
    """

    def __init__(
        self,
        task: Task,
        chat: Chat,
        *,
        seed: int = 0,
        max_new_tokens: int = 256,
        max_turns: int = 8,
        max_calls: int = 256,
        host: str = "127.0.0.1",
        timeout: float = TIMEOUT,
        on_error: Literal["stop", "skip"] = "stop",
        concurrency: int = CONCURRENCY,
        main_thread: Executor | None = None,
    ) -> None:
        if on_error not in ("stop", "skip"):
            raise InputError(f"on_error must be 'stop' or 'skip', not {on_error!r}")
        if not (min(max_new_tokens, max_turns, max_calls, concurrency) >= 1 and timeout > 0):
            raise InputError(
                "max_new_tokens, max_turns, max_calls, timeout and concurrency must be positive"
            )
        self._task = loaded(task)
        self._codec = Codec(chat)
        self._seed = seed
        self._max_new_tokens = max_new_tokens
        self._max_turns = max_turns
        self._skips = on_error == "skip"
        self._caller = Caller(timeout, concurrency, main_thread)
        tools = self._task.tools
        self._format = None if tools is None else ToolFormat(self._codec, tools.schemas)
        self._agent = self._task.agent and AgentPlayer(
            self._task.agent,
            self._codec,
            self._caller,
            host=host,
            max_new_tokens=max_new_tokens,
            max_calls=max_calls,
        )

    def check(self, *files: Sequence[Prompt]) -> None:
        """Raise `InputError` for the first prompt that the template refuses, or that cannot fit."""
        for file in files:
            for prompt in to_check(file):
                self._opening(prompt)

    def length(self, prompt: Prompt) -> int:
        """How many tokens the prompt has, fitting or not. 0 for an agent, or a `reset`."""
        return len(self._encoded(prompt).tokens or ())

    async def play(
        self, prompt: Prompt, generate: Generate, *, count: int, group_size: int = 1
    ) -> list[Episode]:
        """A group of scored episodes. Await many prompts' at once, on one event loop.

        `count` is how many prompts the run drew before this one. Nothing else sets one call
        apart from another, so calls may be made in any order, on any rank, or again.
        """
        return await self.play_each(prompt, [lambda play: play(generate)] * group_size, count=count)

    async def play_each(
        self,
        prompt: Prompt,
        drivers: Sequence[Callable[[PlayEpisode], Awaitable[None]]],
        *,
        count: int,
    ) -> list[Episode]:
        """Like `play`, for a trainer that steers each episode by itself, as in partial rollouts.

        There is an episode for each driver. A driver is given `play`, and awaits `play(generate)`.
        If that raises, it may do so again, which starts the episode afresh with the same seeds.
        """
        self._task.check_one(prompt)
        opening = self._opening(prompt)
        episodes = [Episode(prompt) for _ in drivers]
        responses: list[Response | None] = [None] * len(drivers)

        async def play(index: int, generate: Generate) -> None:
            episodes[index] = Episode(prompt)
            place = self._seed, count, index
            responses[index] = await self._play(episodes[index], opening, generate, place)

        await all_of(drive(functools.partial(play, index)) for index, drive in enumerate(drivers))
        group = [
            (episode, Attempt(response, episode.messages, episode.turns))
            for episode, response in zip(episodes, responses, strict=True)
            if response is not None
        ]
        await self._task.score(group, self._caller, skips=self._skips)
        return episodes

    def _template(self, options: Mapping[str, Any]) -> Template | None:
        tools = self._task.tools
        return self._codec.template({**options, "tools": tools.schemas} if tools else options)

    @functools.cached_property
    def _usual_template(self) -> Template | None:
        return self._template({})

    def _encoded(self, prompt: Prompt) -> _Opening:
        content = prompt.content
        try:
            options = prompt.chat_template_kwargs
            template = self._template(options) if options else self._usual_template
            if self._agent and self._codec.takes_images:
                self._codec.check_images(images_of(content))
            if self._agent or hasattr(self._task.env, "reset"):
                return _Opening(template, content, None)
            return _Opening(template, content, self._codec.encode(content, template))
        except InputError as error:
            raise InputError(f"{prompt.source}: {error}") from None

    def _opening(self, prompt: Prompt) -> _Opening:
        opening = self._encoded(prompt)
        room = self._codec.max_length - self._max_new_tokens
        if (tokens := opening.tokens) is not None and not 0 < len(tokens) <= room:
            raise InputError(
                f"{prompt.source}: the prompt has {len(tokens):,} tokens. It needs at least one, "
                f"and with max_new_tokens ({self._max_new_tokens:,}) must fit the model's context "
                f"of {self._codec.max_length:,}"
            )
        return opening

    def _session(self, episode: Episode, place: tuple[int, ...]) -> Session:
        task = self._task
        if task.env is not None and task.make_env is not None:
            keywords = task.env_keywords(episode.prompt, **env_seeds(place))
            make = task.make_env.bound(episode.prompt, keywords)
            return EnvSession(episode, make, is_async_env(task.env), self._caller)
        if task.tools is not None and self._format is not None:
            return ToolSession(episode, task.tools, self._format, self._caller)
        return Session()

    async def _play(
        self, episode: Episode, opening: _Opening, generate: Generate, place: tuple[int, ...]
    ) -> Response | None:
        """Fill in the episode, and give its last response unless there is none to score."""
        session = self._session(episode, place)
        try:
            if self._agent:
                return await self._agent.play(episode, generate, place)
            async with nullcontext() if type(session) is Session else self._caller.slots, session:
                conversation = self._begin(episode, opening, await session.open())
                if conversation is None:
                    episode.ended = "long_observation"
                    episode.messages = _cut_short(episode.messages)
                    return None
                episode.segments = conversation.segments
                return await self._take_turns(episode, conversation, session, generate, place)
        except CallError as error:
            if not self._skips:
                raise
            episode.ended = "error"
            record_fault(episode, error)
            return None

    def _begin(
        self, episode: Episode, opening: _Opening, own: str | list[Message] | None
    ) -> Conversation | None:
        codec = self._codec
        content, tokens = opening.content, opening.tokens
        episode.messages = list(as_messages(content if own is None else own))
        if is_too_long(codec, episode.messages) and (own is not None or tokens is None):
            return None
        if own is not None:
            content, tokens = codec.vocabulary.as_text(own), None
        try:
            tokens = tokens or codec.encode(content, opening.template)
            if not tokens:
                raise InputError("it is empty")
        except InputError as error:
            raise CallError(f"{episode.prompt.source}: the opening: {error}") from None
        conversation = Conversation(codec, opening.template, content, tokens)
        return conversation if conversation.room > 0 else None

    async def _take_turns(
        self,
        episode: Episode,
        conversation: Conversation,
        session: Session,
        generate: Generate,
        place: tuple[int, ...],
    ) -> Response:
        turn = 0
        while True:
            limit = min(self._max_new_tokens, conversation.room)
            context = conversation.context.copy()
            images = {"images": tuple(conversation.images)} if conversation.images else {}
            answer = await generate(context, seed_of(*place, turn), limit, **images)
            turn += 1
            where = f"{episode.prompt.source}: turn {turn}"
            check_answer(answer, len(conversation.context), where)
            response = conversation.add_answer(answer)
            episode.response = response.text
            episode.messages.append({"role": "assistant", "content": response.text})
            feedback = await session.step(response, turn, turn == self._max_turns)
            observation = as_messages(feedback.observation)
            ending: Ending | None = "done" if feedback.done else "max_turns"
            is_seen = False
            try:
                if not feedback.done and turn < self._max_turns:
                    ending = conversation.add_observation(feedback.observation)
                    is_seen = ending is None
            except InputError as error:
                raise CallError(f"{where}: the observation: {error}") from None
            finally:
                episode.messages += observation if is_seen else _cut_short(observation)
            if ending is not None:
                episode.ended = ending
                return response


def _cut_short(unseen: Sequence[Message]) -> list[Message]:
    """Enough to read of messages that the model never saw, which no context has bounded."""
    kept = unseen[:_UNSEEN_MESSAGES]
    most = _UNSEEN_CHARACTERS // max(1, len(kept))

    def cut(text: str) -> str:
        gap = f"[... {len(text) - most:,} characters left out ...]"
        return text if len(text) <= most else text[: most // 2] + gap + text[-most // 2 :]

    return [{**message, "content": cut(message["content"])} for message in kept]
