"""A replay's work on every rank: the run's steps again, each held against the log."""

import gc
from collections.abc import Generator, Iterator
from contextlib import closing

import torch.distributed as dist

from rl_megatron._commands.diff import describe
from rl_megatron._commands.preflight import read_part
from rl_megatron._commands.replay.breakdown import Breakdown
from rl_megatron._commands.replay.compare import first_difference
from rl_megatron._commands.replay.plan import ReplayPlan, Stretch
from rl_megatron._commands.step import with_other_parts
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._dist.agree import on_first_rank, together
from rl_megatron._dist.ranks import join
from rl_megatron._episodes.feeds import open_feed
from rl_megatron._logs.console import say
from rl_megatron._run.chain import StepLog, logged_steps
from rl_megatron._run.crashes import guarding_user_code
from rl_megatron._run.lag import Schedule
from rl_megatron._run.opening import describe_run
from rl_megatron._run.run import make_step
from rl_megatron._run.step_digests import tensor_names
from rl_megatron._run.trainer import Trainer, trained_networks
from rl_megatron._store import checkpoint
from rl_megatron._store.ahead import PendingLog, StepData, read_episodes
from rl_megatron._store.dependencies import compare, other_arithmetic, record
from rl_megatron._store.progress import Progress, read_progress
from rl_megatron._store.state import HostState, load_state

# What a resume may change without changing any step.
_NO_EFFECT = {
    *("out", "steps", "save_every", "save_rollouts", "loggers"),
    *("keep_last", "keep_every", "keep_best", "eval_every"),
}
_SUMMARY = ("reward", "loss", "grad_norm")


def replay_steps(plan: ReplayPlan) -> bool:
    """Returns whether everything agrees with the log."""
    join(plan.stretches[-1].config.layout)
    first = plan.stretches[0].steps[0]
    last = plan.stretches[-1].steps[-1]
    say(f"replaying step {last} of {plan.run}, from {plan.origin or 'the model'}")
    if plan.edit:
        say(f"the log was edited: {plan.edit}")
    why_not = next(filter(None, map(_why_not_promised, plan.stretches)), None)
    if why_not:
        say(f"{why_not}. So the replay goes on past a difference, and may only come near the run")
    log = _Log(logged_steps(plan.run))
    differs_at = None
    with guarding_user_code(), closing(steps := (state := _Replay(plan)).steps()):
        for step, made, is_drawn in steps:
            names = tensor_names(trained_networks(state.trainer)) if made.tags else []
            if differs_at is None:
                if found := log.difference(step, made, names, is_drawn):
                    differs_at = step
                say(found or f"step {step} agrees with the log")
            if differs_at is not None and step < last and not why_not:
                say(f"step {last} follows from it, so the replay stops here")
                return False
    # A run that is going on may have deleted the checkpoint by now.
    if differs_at is None and plan.saved is not None and on_first_rank(plan.saved.exists):
        tensor = checkpoint.first_other_tensor(plan.saved, trained_networks(state.trainer))
        say(
            f"step {last} {'differs from' if tensor else 'agrees with'} its checkpoint"
            + (f", first in {tensor}" if tensor else "")
        )
        differs_at = last if tensor else None
    say("\n" + log.summary(last, made))
    for section in state.breakdown.sections(plan.top):
        say("\n" + section)
    if differs_at is not None:
        say(f"\nthe replay differs from the run, first at step {differs_at}")
    elif plan.edit:
        say(f"\nsteps {first} to {last} agree, but the log was edited: {plan.edit}")
    else:
        what = "episode and metric" if why_not else "digest"
        which = f"step {last}" if first == last else f"steps {first} to {last}"
        say(f"\nevery {what} agrees with the log, in {which}")
    return differs_at is None and not plan.edit


def _why_not_promised(stretch: Stretch) -> str | None:
    if not stretch.start.settings.get("exact"):
        return (
            f"step {stretch.steps[0]} was not exact: it has no digests, and another layout, "
            "processor or number of threads rounds otherwise"
        )
    return other_arithmetic(stretch.start.arithmetic)


class _Log:
    """The run's log, which rank 0 reads. Steps are asked for in order."""

    def __init__(self, steps: Iterator[StepLog]) -> None:
        self._steps = steps
        self._latest: StepLog | None = None

    def difference(
        self, step: int, made: PendingLog, tensors: list[str], is_drawn: bool
    ) -> str | None:
        def find() -> str | None:
            if (logged := self._at(step)) is None:
                return f"step {step} is missing from the log"
            if (found := first_difference(logged, made, tensors, is_drawn)) is None:
                return None
            heading = f"step {step} differs from the log, in {found.stage}"
            return describe(heading, found, ("logged", "replayed"))

        return on_first_rank(find)

    def summary(self, step: int, made: PendingLog) -> str:
        logged = on_first_rank(lambda: log.metrics if (log := self._at(step)) else {})
        parts = [
            f"{name} {made.metrics[name]:.4g}"
            + (
                f" (logged: {then:.4g})"
                if type(then := logged.get(name)) is float and then != made.metrics[name]
                else ""
            )
            for name in _SUMMARY
            if name in made.metrics
        ]
        return f"step {step}: {', '.join(parts)}"

    def _at(self, step: int) -> StepLog | None:
        while self._latest is None or self._latest.step < step:
            if (following := next(self._steps, None)) is None:
                return None
            self._latest = following
        return self._latest if self._latest.step == step else None


class _Replay:
    """Stands in for the `Run`: the same state, and no folder."""

    trainer: Trainer
    breakdown: Breakdown

    def __init__(self, plan: ReplayPlan) -> None:
        self._plan = plan
        self.prompts_drawn = 0
        self.progress = Progress()
        self.ahead: list[StepData] = []

    def steps(self) -> Generator[tuple[int, PendingLog, bool], None, None]:
        """Each step's number, what it would log, and whether its episodes were drawn again."""
        last = self._plan.stretches[-1].steps[-1]
        for stretch in self._plan.stretches:
            self._begin(stretch)
            with closing(self._data(stretch)) as each:
                for data in each:
                    if self.trainer.step + 1 == last:
                        self.breakdown = Breakdown(trained_networks(self.trainer), data.samples)
                    made = make_step(self.trainer, data)
                    yield self.trainer.step, made, stretch.inputs is not None

    def _begin(self, stretch: Stretch) -> None:
        config, start = stretch.config, stretch.start
        is_first = stretch is self._plan.stretches[0]
        if is_first:
            self.trainer = Trainer(config)
        elif _in_effect(config) != _in_effect(self.trainer.config):
            self._change_settings(config)
        networks = trained_networks(self.trainer)
        present = record(networks["policy"], {})
        if is_first:
            say(describe_run(config, networks["policy"].ranks.device).partition("\n")[0])
        if is_first and (origin := self._plan.origin) is not None:
            manifest, _ = checkpoint.restore(origin, networks, present)
            self.trainer.step = manifest.step
            self.trainer.algorithm_state = manifest.algorithm_state
            self.prompts_drawn = drawn = manifest.prompts_drawn
            self.progress = together(lambda: read_progress(origin, manifest.files, drawn))
            self.ahead, _ = read_episodes(origin, manifest.files)
        if stretch.steps[0] == start.first_step:
            del self.ahead[start.ahead :]  # a failure may have cost the run the draw under way
        source = "drawing the episodes again" if stretch.inputs else "reading the kept samples"
        say(f"from step {stretch.steps[0]}: {source}")
        if start.depends_on and (
            changes := compare(self._plan.run, start.depends_on, present, config)
        ):
            say("inputs that have changed since then: " + "; ".join(changes))

    def _change_settings(self, config: TrainerConfig) -> None:
        """What a resume did, with the host's memory in place of a checkpoint."""
        state = HostState(trained_networks(self.trainer))
        step = self.trainer.step
        algorithm_state = self.trainer.algorithm_state
        counts = [network.optimizer.steps for network in trained_networks(self.trainer).values()]
        del self.trainer
        gc.collect()  # or the devices would need room for both
        self.trainer = Trainer(config)
        self.trainer.step = step
        self.trainer.algorithm_state = algorithm_state
        networks = trained_networks(self.trainer)
        load_state(state, networks)
        for network, count in zip(networks.values(), counts, strict=True):
            network.optimizer.steps = count

    def _data(self, stretch: Stretch) -> Generator[StepData, None, None]:
        config = stretch.config
        if stretch.inputs is None or not isinstance(config, RunConfig):
            yield from (self._read(stretch, step) for step in stretch.steps)
            return
        # Nothing is evaluated, so held-out samples need no score.
        with open_feed(config, stretch.inputs, self.trainer.policy, lambda _: {}) as feed:
            schedule = Schedule(self, feed, config.sampling.lag)
            for _ in stretch.steps:
                yield schedule.next_step()
            schedule.catch_up()

    def _read(self, stretch: Stretch, step: int) -> StepData:
        spec = trained_networks(self.trainer)["policy"].spec
        key = stretch.start.rollouts.reward_key if stretch.start.rollouts else None
        place = dist.get_rank(), dist.get_world_size()
        part = together(lambda: read_part(stretch.files[step], spec, stretch.config, key, *place))
        return StepData(step - 1, 0, [sample for _, sample in with_other_parts(part)], [], {})


def _in_effect(config: TrainerConfig) -> dict[str, object]:
    return config.model_dump(exclude=_NO_EFFECT)
