"""The data of a run that samples nothing, such as `sft`."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.sources import source_configs
from rl_megatron._data.sample import Sample
from rl_megatron._dist.shares import shared_out
from rl_megatron._episodes.evaluation import Evaluation, timed
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.inputs import Inputs, make_reader
from rl_megatron._episodes.mix import Mix, Pick
from rl_megatron._episodes.rows import extra_of, origin, split_by_source
from rl_megatron._families.spec import ModelSpec
from rl_megatron._store.ahead import StepData
from rl_megatron._store.progress import Progress


class Demonstrations(Feed):
    """The conversations of the sources' files."""

    def __init__(
        self,
        config: RunConfig,
        inputs: Inputs,
        spec: ModelSpec,
        score: Callable[[Sequence[Sample]], Mapping[str, float]],
    ) -> None:
        """`score` gives the metrics of the held-out samples."""
        self._inputs = inputs
        self._score = score
        self._columns = needs_of(config.algorithm).columns
        self._mix = Mix(config, inputs.prompts)
        self._readers = {
            name: make_reader(source, inputs, spec)
            for name, source in source_configs(config).items()
        }
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, progress: Progress) -> Callable[[], StepData]:
        picks, taken = self._mix.take(step, progress)
        groups = self._groups(picks)
        # On the rank that made the samples, since naming an image may have to read it.
        texts = shared_out(picks, lambda pick: self._readers[pick.source].texts(pick.prompt))
        rows = [
            {
                "group_index": at,
                **origin(pick.source, pick.prompt),
                **texts[at],
                "tokens": sum(sample.trained_tokens for sample in groups[at]),
            }
            for at, pick in enumerate(picks)
        ]
        metrics: dict[str, float] = {}
        parts = split_by_source((x.source, x.prompt, rows[at]) for at, x in enumerate(picks))
        for name, own in parts.items():
            metrics[f"source/{name}/prompts"] = len(own)
            metrics[f"source/{name}/trained_tokens"] = sum(row["tokens"] for row in own)
        samples = [sample for group in groups for sample in group]
        return lambda: StepData(step - 1, len(picks), samples, rows, metrics, taken=taken)

    def evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        whole = self._held_out[""]
        figures = {"": self._score(whole)}
        for name, own in self._held_out.items():
            if name:
                figures[f"/{name}"] = figures[""] if len(own) == len(whole) else self._score(own)
        metrics = {
            f"eval_{key}{name}": value for name in figures for key, value in figures[name].items()
        }
        return timed(step, metrics, [], started)

    @functools.cached_property
    def _held_out(self) -> dict[str, list[Sample]]:
        """All the samples, under "", and those of each source and `data_source`."""
        held_out = self._inputs.held_out
        picks = [Pick(source, prompt, 0) for source in held_out for prompt in held_out[source]]
        groups = self._groups(picks)
        parts = split_by_source((x.source, x.prompt, groups[at]) for at, x in enumerate(picks))
        return {
            name: [sample for group in own for sample in group]
            for name, own in {"": groups, **parts}.items()
        }

    def _groups(self, picks: Sequence[Pick]) -> list[list[Sample]]:
        """Each prompt's samples. The ranks share the tokenizing."""
        groups = shared_out(picks, lambda pick: self._readers[pick.source].samples(pick.prompt))
        extras = [extra_of(pick.prompt, self._columns) for pick in picks]
        return [
            [
                dataclasses.replace(sample, group_index=at, rollout_id=at, extra=extras[at])
                for sample in groups[at]
            ]
            for at in range(len(picks))
        ]
