"""The loop of `train`, on every rank."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers.utils.logging import disable_progress_bar

from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError
from rl_megatron._hf_sampler import TransformersSampler, end_tokens
from rl_megatron._ranks import from_all, on_first_rank, together
from rl_megatron._run import Run, say
from rl_megatron._sampler import Answer, Request, Sampler
from rl_megatron._task import Question, Task, find_reward, next_questions, seed_of


@dataclass(frozen=True)
class _Scored:
    answer: Answer
    text: str
    reward: float


class Loop:
    def __init__(
        self,
        config: RunConfig,
        run: Run,
        task: Task,
        reward: Callable[..., Any] | None,
        make_sampler: Callable[[], Sampler] | None,
    ) -> None:
        self._config, self._run, self._task, self._trainer = config, run, task, run.trainer
        self._reward = together(lambda: find_reward(config, reward))
        self._sampler = together(make_sampler or self._own_sampler)
        self._sampler_step: int | None = None

    def run(self) -> list[dict[str, float]]:
        config, trainer, history, before = self._config, self._trainer, [], {}
        if self._task.held_out and trainer.step == 0:
            before = {"eval_reward_before": self._evaluate()}
            say(f"step 0: eval_reward {before['eval_reward_before']:.3f}")
        hidden = True if dist.get_rank() else None  # None: shown on a terminal only
        bar = tqdm(total=config.steps, initial=trainer.step, unit="step", disable=hidden)
        with bar:
            while trainer.step < config.steps:
                history.append(self._step(before))
                before = {}
                if trainer.step % config.save_every == 0 or trainer.step == config.steps:
                    self._run.save()
                bar.update()
        if history:
            say(f"saved the model to {self._run.folder.model}")
        else:
            say(f"the run has made its {config.steps} steps; raise --steps to go on")
        return history

    def _step(self, extra: dict[str, float]) -> dict[str, float]:
        config, sampling, step = self._config, self._config.sampling, self._trainer.step
        questions = next_questions(self._task, config, self._run.prompts_drawn)
        self._run.prompts_drawn += len(questions)
        requests = [
            Request(
                question.tokens,
                [seed_of(config.seed, step, group, at) for at in range(sampling.group_size)],
                sampling.max_new_tokens,
                config.temperature,
                sampling.top_p,
            )
            for group, question in enumerate(questions)
        ]
        groups = self._answer(questions, requests)
        drawn = [(group, one) for group, scored in enumerate(groups) for one in scored]
        metrics = self._trainer.update([_sample(questions[g], g, one) for g, one in drawn]) | extra
        is_due = (step + 1) % config.eval_every == 0 or step + 1 == config.steps
        if self._task.held_out and is_due:
            metrics["eval_reward"] = self._evaluate()

        rows = [_row(step + 1, questions[group], group, one) for group, one in drawn]
        on_first_rank(lambda: self._run.folder.log_samples(rows))
        on_first_rank(lambda: self._run.folder.log_to_tensorboard(metrics))
        self._run.report(metrics)
        for question, scored in list(zip(questions, groups, strict=True))[:2]:
            content = question.prompt.content
            asked = _short(content if isinstance(content, str) else content[-1]["content"])
            say(f"    {asked} -> {_short(scored[0].text)} (reward {scored[0].reward:g})")
        return metrics

    def _evaluate(self) -> float:
        """The mean reward of one greedy answer to each held-out prompt."""
        questions, length = self._task.held_out, self._config.sampling.max_new_tokens
        groups = self._answer(questions, [Request(q.tokens, [0], length, 0, 1) for q in questions])
        return math.fsum(scored[0].reward for scored in groups) / len(groups)

    def _answer(
        self, questions: Sequence[Question], requests: Sequence[Request]
    ) -> list[list[_Scored]]:
        """Each rank samples and scores its share of the prompts; all get every answer."""
        if self._sampler_step != self._trainer.step:
            together(self._send_weights)
            self._sampler_step = self._trainer.step
        ranks = dist.get_world_size()
        mine = slice(dist.get_rank(), None, ranks)

        def sample_and_score() -> list[list[_Scored]]:
            groups = self._sampler.sample(requests[mine])
            if [len(group) for group in groups] != [len(r.seeds) for r in requests[mine]]:
                raise InputError("the sampler must return one answer for each seed of each request")
            return [
                [self._score(question, answer) for answer in group]
                for question, group in zip(questions[mine], groups, strict=True)
            ]

        shares = from_all(together(sample_and_score))
        return [shares[index % ranks][index // ranks] for index in range(len(requests))]

    def _send_weights(self) -> None:
        weights = self._trainer.weights()
        try:
            self._sampler.load_weights(weights)
        finally:
            for _ in weights:  # the other ranks need this one, whatever its sampler read
                pass

    def _score(self, question: Question, answer: Answer) -> _Scored:
        text = self._task.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        return _Scored(answer, text, self._reward(question.prompt, text))

    def _own_sampler(self) -> Sampler:
        config, spec = self._config, self._trainer._policy.spec
        disable_progress_bar()
        return TransformersSampler(
            spec,
            end_tokens(spec, self._task.tokenizer.eos_token_id),
            self._run.device,
            getattr(torch, config.dtype),
            batch_size=config.sampling.batch_size,
            exact=config.exact,
        )


def _sample(question: Question, group: int, scored: _Scored) -> Sample:
    answer, ids, offsets = scored.answer, None, None
    if answer.kept_ids is not None:
        ids = [token for kept in answer.kept_ids for token in kept]
        offsets = [0, *itertools.accumulate(map(len, answer.kept_ids))]
    return Sample(
        tokens=[*question.tokens, *answer.tokens],
        response_length=len(answer.tokens),
        reward=scored.reward,
        group_index=group,
        rollout_log_probs=answer.log_probs,
        rollout_top_p_token_ids=ids,
        rollout_top_p_token_offsets=offsets,
    )


def _row(step: int, question: Question, group: int, scored: _Scored) -> dict[str, Any]:
    return {
        "step": step,
        "group_index": group,
        "prompt": question.prompt.content,
        "label": question.prompt.label,
        "response": scored.text,
        "reward": scored.reward,
    }


def _short(text: str) -> str:
    line = " ".join(text.split())
    return repr(line if len(line) <= 70 else line[:67] + "...")
