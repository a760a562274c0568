"""`launch`: a `Trainer` on ranks of its own, driven from a plain script or a notebook."""

import asyncio
import atexit
import functools
import operator
import signal
import uuid
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from rl_megatron._algorithm.learner import Learner
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._commands import hosted
from rl_megatron._config import TrainerConfig
from rl_megatron._config.paths import anchored, anchored_path
from rl_megatron._dist.launch import is_in_job, named_launcher
from rl_megatron._dist.launcher import LauncherName, RankGroup, Starter
from rl_megatron._dist.messages import pack
from rl_megatron._dist.shipping import Shipment
from rl_megatron._errors import InputError, RunError
from rl_megatron._run.trainer import Trainer

P = ParamSpec("P")
T = TypeVar("T")

# The ranks outlive an error if all raise it. On a busy host they do so some seconds apart.
_GRACE_SECONDS = 10


def launch(
    config: TrainerConfig, *, loss: CustomLoss | None = None, launcher: LauncherName = "local"
) -> "RemoteTrainer":
    """Start the layout's ranks, here or on a Ray cluster, and build a `Trainer` on them.

        with rl_megatron.launch(config) as trainer:
            metrics = trainer.update(samples)

    Leaving the block ends the ranks, as does `close`.
    """
    if is_in_job():
        raise InputError("launch starts ranks of its own; on a rank of a job, build a Trainer")
    config = anchored(config)
    starter = named_launcher(launcher, shares_script=False)
    shipment = Shipment.of(config) if starter.is_remote else Shipment()
    build = functools.partial(hosted.build, config, loss, shipment)
    calls = _Calls(starter, config)
    try:
        return RemoteTrainer(calls, config, calls.submit(build).result())
    except BaseException:
        calls.close(wait=False)
        raise


class Pending(Coroutine[Any, Any, T]):
    """A call that is under way on the ranks, whether or not anybody waits for it.

    Await it, or call `result` from code that is not async. It cannot be taken back.
    """

    def __init__(self, future: Future[T]) -> None:
        self._future = future
        self._is_seen = False

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._future.done()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the call, and return its result or raise its error."""
        self._future.exception(timeout)
        self._is_seen = True
        return self._future.result()

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            # `wait` never cancels what it waits for, so a time-out leaves the call in its queue.
            waiter = asyncio.wrap_future(self._future)
            waiter.add_done_callback(lambda x: x.exception())  # or asyncio logs it as unseen
            yield from asyncio.wait([waiter]).__await__()
        return self.result()

    # With these two it is a coroutine, which `asyncio.run` and `create_task` insist on.
    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

    @functools.cached_property
    def _steps(self) -> Generator[Any, None, T]:
        return self.__await__()


class _Calls:
    """The ranks, and the one thread that gives them their calls in the order of the script."""

    def __init__(self, starter: Starter, config: TrainerConfig) -> None:
        self._cleanup = ExitStack()
        self._ranks: RankGroup = self._cleanup.enter_context(starter.start(config.layout))
        self._ranks.grace = _GRACE_SECONDS
        self._thread = ThreadPoolExecutor(1, "rl-megatron calls")
        self._failed: list[Pending[Any]] = []
        self._why_ended = ""
        # Otherwise Python would wait for the ranks for ever, when a script ends without `close`.
        atexit.register(self.close, wait=False)

    def submit(self, work: Callable[[], T]) -> Pending[T]:
        """The arguments are copied now, so the script may change them at once."""
        self._check_alive()
        future = self._thread.submit(self._call, pack(work))
        pending = Pending(future)

        def note_failure(_: object) -> None:
            if future.exception():
                self._failed.append(pending)

        future.add_done_callback(note_failure)
        return pending

    def close(self, *, wait: bool) -> None:
        """With `wait`, the calls under way are finished, and an error that nobody saw is raised."""
        atexit.unregister(self.close)
        try:
            self._thread.shutdown(wait)
        finally:
            if not self._why_ended:
                self._why_ended = "the trainer is closed"
                self._ranks.signal(signal.SIGKILL)  # which ends any call at once
            self._thread.shutdown()
            self._cleanup.close()
        failed, self._failed = self._failed, []
        for pending in failed if wait else ():
            if not pending._is_seen:  # noqa: SLF001 (this module's class)
                pending.result()

    def _call(self, message: bytes) -> Any:
        self._check_alive()
        try:
            return self._ranks.call_packed([message])
        except Exception as error:
            if not (self._ranks.is_in_step or self._why_ended):
                self._why_ended = f"an earlier call failed: {error}"
                self._cleanup.close()
            raise

    def _check_alive(self) -> None:
        if self._why_ended:
            raise RunError(f"the ranks have ended, because {self._why_ended}")


def _forms(
    method: Callable[Concatenate[Any, P], T],
) -> tuple[Callable[Concatenate[Any, P], T], Callable[Concatenate[Any, P], Pending[T]]]:
    """A method of `Trainer` or `Learner`, as one that blocks and one that returns at once."""
    name = method.__name__
    is_trainers = vars(Trainer).get(name) is method

    def begin(self: "RemoteLearner", /, *args: Any, **kwargs: Any) -> Pending[T]:
        if name.startswith(("save_", "load_")):  # the ranks have another working directory
            args = tuple(map(anchored_path, args))
            kwargs = {key: anchored_path(value) for key, value in kwargs.items()}
        call = operator.methodcaller(name, *args, **kwargs)
        return self._submit(call, of_trainer=is_trainers)

    @functools.wraps(method)
    def blocking(self: "RemoteLearner", /, *args: Any, **kwargs: Any) -> T:
        return begin(self, *args, **kwargs).result()

    functools.update_wrapper(begin, method)
    begin.__name__ = f"{name}_async"
    begin.__doc__ = f"Begin `{name}`, and return a `Pending` for its result."
    return blocking, begin


class RemoteLearner:
    """A `Learner` on the ranks of a `RemoteTrainer`.

    Each method blocks, and returns what `Learner`'s does, with tensors in host memory. Its
    `_async` form returns a `Pending` at once. The ranks make the calls in the order given.
    """

    def __init__(self, calls: _Calls, role: str) -> None:
        self._calls = calls
        self._role = role

    forward, forward_async = _forms(Learner.forward)
    forward_backward, forward_backward_async = _forms(Learner.forward_backward)
    forward_backward_groups, forward_backward_groups_async = _forms(Learner.forward_backward_groups)
    sample_scores, sample_scores_async = _forms(Learner.sample_scores)
    optimizer_step, optimizer_step_async = _forms(Learner.optimizer_step)
    sample, sample_async = _forms(Learner.sample)
    save_model, save_model_async = _forms(Learner.save_model)
    save_adapter, save_adapter_async = _forms(Learner.save_adapter)
    save_checkpoint, save_checkpoint_async = _forms(Learner.save_checkpoint)
    load_checkpoint, load_checkpoint_async = _forms(Learner.load_checkpoint)

    @property
    def steps(self) -> int:
        """The number of optimizer steps that have changed the weights."""
        return self._submit(operator.attrgetter("steps")).result()

    @property
    def context_length(self) -> int:
        """The most tokens that a sample may have."""
        return self._submit(operator.attrgetter("context_length")).result()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors under Hugging Face's names, one at a time. You may stop early."""
        step = functools.partial(hosted.next_weight, uuid.uuid4().hex)
        return iter(lambda: self._submit(step).result(), None)

    def weights_async(self) -> Pending[list[tuple[str, Tensor]]]:
        """Begin to fetch all of `weights` at once."""
        return self._submit(hosted.all_weights)

    def _submit(self, function: Callable[[Any], T], *, of_trainer: bool = False) -> Pending[T]:
        role = None if of_trainer else self._role
        return self._calls.submit(functools.partial(hosted.apply, role, function))


class RemoteTrainer(RemoteLearner):
    """What `launch` returns. It has `Trainer`'s methods, and its policy's other ones.

    Attributes:
        policy, critic, reference, teacher: `RemoteLearner`s; `None` where the algorithm has none.
    """

    def __init__(self, calls: _Calls, config: TrainerConfig, roles: list[str]) -> None:
        super().__init__(calls, "policy")
        self.config = config
        self.policy = RemoteLearner(calls, "policy")
        learners = {role: RemoteLearner(calls, role) for role in roles}
        self.critic = learners.get("critic")
        self.reference = learners.get("reference")
        self.teacher = learners.get("teacher")

    update, update_async = _forms(Trainer.update)
    log_probs, log_probs_async = _forms(Trainer.log_probs)
    sample, sample_async = _forms(Trainer.sample)  # type: ignore[assignment]
    save_checkpoint, save_checkpoint_async = _forms(Trainer.save_checkpoint)
    load_checkpoint, load_checkpoint_async = _forms(Trainer.load_checkpoint)

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._submit(operator.attrgetter("step"), of_trainer=True).result()

    @property
    def algorithm_state(self) -> dict[str, Any]:
        """A copy of the algorithm's `state`, as a checkpoint holds it."""
        return self._submit(operator.attrgetter("algorithm_state"), of_trainer=True).result()

    @algorithm_state.setter
    def algorithm_state(self, state: Mapping[str, Any]) -> None:
        change = operator.methodcaller("__setattr__", "algorithm_state", dict(state))
        self._submit(change, of_trainer=True).result()

    def close(self) -> None:
        """Finish the calls under way, and end the ranks. Raises any error that nobody awaited."""
        self._calls.close(wait=True)

    def __enter__(self) -> "RemoteTrainer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._calls.close(wait=kind is None)
