"""`data.reward_model`: a sequence classifier that scores episodes on the trainer's ranks."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rl_envs import Chat, Episode
from rl_envs.support import Codec, as_messages
from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import together
from rl_megatron._dist.memory import memory_explained
from rl_megatron._dist.shares import shared_out
from rl_megatron._episodes.task import UNSCORED
from rl_megatron._episodes.whole_text import whole_tokens
from rl_megatron._errors import InputError, RunError
from rl_megatron._families.find import find_reward_model
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._learner.learner import ShardedModel, build_network

NAME = "reward_model"  # among an episode's rewards


class Finished(Protocol):
    @property
    def episode(self) -> Episode: ...
    @property
    def samples(self) -> list[Sample]: ...
    @property
    def source(self) -> str: ...


class RewardModels:
    """Those of a run's sources. They are sharded as the policy is, so all ranks make each call."""

    def __init__(self, sources: Mapping[str, RunConfig]) -> None:
        learners: dict[Path, ShardedModel] = {}  # sources that name one model share it
        self._by_source = {}
        for name, source in sources.items():
            if source.data.reward_model is None:
                continue
            spec: Any = together(functools.partial(find_reward_model, source))
            if spec.folder not in learners:
                with memory_explained(source):
                    learners[spec.folder] = ShardedModel(build_network(spec, source, frozen=True))
            self._by_source[name] = _RewardModel(source, spec, learners[spec.folder])

    def score(self, finished: Sequence[Finished]) -> None:
        """Add the weighted score to the reward of each episode that has one."""
        for name, model in self._by_source.items():
            own = [one for one in finished if one.source == name]
            for one in own:
                one.episode.rewards.pop(UNSCORED, None)  # it only held this model's place
            model.score([one for one in own if one.episode.reward is not None])


class _RewardModel:
    def __init__(self, config: RunConfig, spec: ModelSpec, learner: ShardedModel) -> None:
        self._config = config
        self._learner = learner
        chat = Chat(
            together(lambda: load_tokenizer(spec)),
            max_length=spec.context_length,
            vocab_size=spec.vocab_size,
            date=config.data.date,
        )
        self._codec = Codec(chat)

    def score(self, scored: Sequence[Finished]) -> None:
        texts = shared_out(scored, lambda one: self._tokens(one.episode))
        limit = self._codec.max_length
        for one, tokens in zip(scored, texts, strict=True):
            if len(tokens) > limit:
                self._leave_out(one, len(tokens))
        # Each text is scored once. Two scores of it could differ in their last bits, and a group's
        # normalisation would blow that up into an advantage.
        distinct = list(dict.fromkeys(tokens for tokens in texts if len(tokens) <= limit))
        if not distinct:
            return
        with memory_explained(self._config):
            found = self._learner.sample_scores([Sample.unscored(list(x), 0) for x in distinct])
        scores = dict(zip(distinct, found.tolist(), strict=True))
        for one, tokens in zip(scored, texts, strict=True):
            if one.episode.reward is not None:
                score = scores[tokens]
                if not math.isfinite(score):
                    raise RunError(f"{one.episode.prompt.source}: the reward model gave {score}")
                one.episode.rewards[NAME] = score
                one.episode.reward += self._config.data.reward_model_weight * score

    def _tokens(self, episode: Episode) -> tuple[int, ...]:
        """Up to the policy's last turn."""
        given = as_messages(episode.prompt.content)
        # An answer that spells a special token must not close its turn, and write the next itself.
        as_text = self._codec.vocabulary.as_sampled
        messages = [
            turn if turn in given else {**turn, "content": as_text(turn["content"], ())}
            for turn in episode.messages
        ]
        while len(messages) > 1 and messages[-1]["role"] != "assistant":
            messages.pop()
        try:
            return tuple(whole_tokens(self._codec, messages, episode.prompt.chat_template_kwargs))
        except InputError as error:
            raise InputError(f"{episode.prompt.source}: for data.reward_model, {error}") from None

    def _leave_out(self, one: Finished, length: int) -> None:
        """Cutting it would give a score to a part of the answer, whatever the rest says."""
        episode = one.episode
        cause = (
            f"{episode.prompt.source}: with its answer it has {length:,} tokens, and "
            f"data.reward_model reads at most {self._codec.max_length:,}"
        )
        if self._config.data.on_reward_error == "stop":
            raise InputError(
                f'{cause}. Lower sampling.max_new_tokens, or set data.on_reward_error = "skip" to '
                "leave such answers out"
            )
        episode.reward = None
        episode.rewards[NAME] = None
        episode.error = cause
        one.samples.clear()
