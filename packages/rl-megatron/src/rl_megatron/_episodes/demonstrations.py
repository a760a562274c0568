"""The data of an `sft` run, which samples nothing."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import torch.distributed as dist

from rl_envs import Prompt
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, together
from rl_megatron._episodes.conversations import Conversations, whole_conversation
from rl_megatron._episodes.evaluation import Evaluation, timed
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.rows import Row, extra_of, origin
from rl_megatron._episodes.task import Inputs, prompt_at
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec
from rl_megatron._store.ahead import StepData


class Demonstrations(Feed):
    """The conversations of a file."""

    def __init__(
        self,
        config: RunConfig,
        inputs: Inputs,
        spec: ModelSpec,
        score: Callable[[Sequence[Sample]], Mapping[str, float]],
    ) -> None:
        """`score` gives the metrics of the held-out samples."""
        self._config = config
        self._inputs = inputs
        self._score = score
        self._columns = needs_of(config.algorithm).columns
        ends = end_tokens(spec, inputs.tokenizer.eos_token_id)
        self._conversations = Conversations(inputs.chat(config), ends, tools=config.data.tools)
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, prompts_drawn: int) -> Callable[[], StepData]:
        counts = range(prompts_drawn, prompts_drawn + self._config.sampling.prompts_per_step)
        prompts = [prompt_at(self._inputs.prompts, self._config, count) for count in counts]
        samples = self._samples(prompts)
        rows = _rows(prompts, samples)
        return lambda: StepData(step - 1, len(prompts), samples, rows, {})

    def evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        metrics = {f"eval_{name}": value for name, value in self._score(self._held_out).items()}
        return timed(step, metrics, [], started)

    @functools.cached_property
    def _held_out(self) -> list[Sample]:
        return self._samples(self._inputs.held_out)

    def _samples(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """The ranks share the tokenizing."""
        ranks = dist.get_world_size()
        own = range(dist.get_rank(), len(prompts), ranks)
        shares = from_all(together(lambda: [self._conversations.samples(prompts[i]) for i in own]))
        extras = [extra_of(prompt, self._columns) for prompt in prompts]
        return [
            dataclasses.replace(sample, group_index=at, rollout_id=at, extra=extras[at])
            for at in range(len(prompts))
            for sample in shares[at % ranks][at // ranks]
        ]


def _rows(prompts: Sequence[Prompt], samples: Sequence[Sample]) -> list[Row]:
    rows = []
    for group, prompt in enumerate(prompts):
        *before, last = whole_conversation(prompt)
        texts = {"prompt": before, "response": last["content"]}
        rows.append({"group_index": group, **origin(prompt), **texts, "tokens": 0})
    for sample in samples:
        rows[int(sample.group_index)]["tokens"] += sum(sample.loss_mask or ())
    return rows
