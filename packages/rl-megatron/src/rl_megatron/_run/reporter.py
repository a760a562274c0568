"""Logging a run's steps: to its loggers, and in an exact run to the chain of digests."""

from collections.abc import Callable, Mapping
from typing import Any

from rl_megatron._config import TrainerConfig
from rl_megatron._dist.agree import on_first_rank
from rl_megatron._logs.console import Console
from rl_megatron._logs.loggers import JsonLines, Logger
from rl_megatron._run.chain import STEP_DIGEST, StepLog
from rl_megatron._store.ahead import PendingLog
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.images import save_thumbnails


class Reporter:
    """All ranks make the same calls. Only the first writes, and a failure there is raised on all.

    Attributes:
        step_digest: The last one logged, which the next step's is chained to.
    """

    def __init__(self, config: TrainerConfig, folder: RunFolder) -> None:
        self.step_digest = 0
        self._folder = folder
        self._loggers: list[Logger] = [JsonLines(folder.path), Console(config, folder.path)]
        self._held_out_rows: list[dict[str, Any]] = []  # until their step's row is logged

    def add_logger(self, make: Callable[[], Logger]) -> None:
        on_first_rank(lambda: self._loggers.append(make()))

    def log_step(self, made: PendingLog, more: Mapping[str, float]) -> dict[str, float]:
        """Log a step with these further metrics, and return all of them, with any digests."""
        metrics = made.metrics | dict(more)
        # The tags tell whether the step was exact: a resume with other settings may be logging it.
        if made.tags:
            metrics |= on_first_rank(lambda: self._log_digests(metrics, made))
        self._to_loggers(lambda logger: logger.log(metrics, made.rows))
        self.step_digest = int(metrics.get(STEP_DIGEST, 0))
        self._held_out_rows = []
        return metrics

    def log_held_out(
        self, step: int, metrics: Mapping[str, float], rows: list[dict[str, Any]]
    ) -> None:
        """Log an evaluation, before the row of its step."""
        save_thumbnails(self._folder.path, rows)
        self._held_out_rows = rows if step else []  # step 0 has no row for a digest
        self._to_loggers(lambda logger: logger.log_held_out(step, metrics, rows))

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()

    def _log_digests(self, metrics: Mapping[str, float], made: PendingLog) -> dict[str, int]:
        log = StepLog.of(metrics, made.rows, self._held_out_rows)
        self._folder.log_tags(log.step, log.own_tags() | made.tags)
        return log.digests(self.step_digest)

    def _to_loggers(self, send: Callable[[Logger], None]) -> None:
        def to_all() -> None:
            for logger in self._loggers:
                send(logger)

        on_first_rank(to_all)
