"""Two runs of examples/proof side by side, which must agree in every bit.

One is unbroken. The other loses a rank, and goes on at another layout with another instruction
set. It needs no network. With GPUs it needs four.
"""

import argparse
import contextlib
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from workspace import ROOT

CONFIG = ROOT / "examples" / "proof" / "run.toml"
FIRST_LAYOUT = ("--dp", "2", "--tp", "2", "--ep", "2", "--distributed-optimizer")
SECOND_LAYOUT = ("--cp", "2", "--pp", "2")
KILLED_AFTER = 3  # a step later than the first checkpoint, so work is lost
# On one rank, from a checkpoint that the second layout wrote.
REPLAY = ("--step", "5", "--cp", "1", "--pp", "1")

_WORDS = ["?", "<s>", "</s>", "user", "assistant", "guess", "the", "digit", "after"]
_WORDS += ["higher", "lower", *"0123456789"]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16},
    **{"num_experts": 8, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
    # With one table for both ends it tends to repeat a word, which speculation can then draft.
    **{"tie_word_embeddings": True, "initializer_range": 0.05},
}


def write_model(folder: Path) -> Path:
    """A tiny random model of Qwen3-Next's kind, which knows the game's words."""
    import tiny_inputs

    tiny_inputs.write_model(folder, "qwen3_next", _WORDS, _TEMPLATE, **_SHAPE)
    return folder


def older_processor() -> dict[str, str]:
    """The environment that holds a run to the next instruction set below this machine's."""
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    path = ROOT / "packages" / "rl-megatron" / "tests" / "megatron_processors.py"
    machines = runpy.run_path(str(path))["MACHINES"]
    if features.get("avx2"):
        return machines["AVX2" if features.get("avx512f") else "x86-64-v2"]
    # As on Arm: only what every processor of the architecture has.
    return {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default"}


def has_work_to_lose(out: Path) -> bool:
    is_saved = any(out.glob("checkpoints/step-*"))
    return is_saved and (out / "metrics.jsonl").read_text().count("\n") >= KILLED_AFTER


class Command:
    """`rl-megatron` with these arguments, which prints into `log`."""

    def __init__(
        self, log: Path, arguments: Sequence[Any], environment: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        # The two runs share the cores, and more threads gain nothing on so small a model.
        variables = os.environ | {"OMP_NUM_THREADS": "1", **(environment or {})}
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rl_megatron", *map(str, arguments)],
                stdout=file,
                stderr=file,
                env=variables,
                process_group=0,
            )

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def said(self, pattern: str, status: int = 0) -> str:
        """Wait for its end, which must have this status. Returns what its log has of `pattern`."""
        is_as_expected = self.process.wait() == status
        if not (is_as_expected and (found := re.search(pattern, self.log.read_text()))):
            sys.exit(f"a command did not end as it should; its log is {self.log}")
        return found[0]

    def kill_a_rank(self) -> None:
        """The youngest of those that it has started."""
        processes = psutil.Process(self.process.pid).children(recursive=True)
        max(processes, key=lambda process: (process.create_time(), process.pid)).kill()


@contextlib.contextmanager
def _training(
    folder: Path, run: str, log: str, layout: Sequence[str], environment: Mapping[str, str]
) -> Iterator[Command]:
    print(f"{run}: started at {' '.join(layout) or 'one rank'}", flush=True)
    arguments = ["train", CONFIG, "--model", folder / "model", "--out", folder / run, "--resume"]
    with Command(folder / f"{log}.log", [*arguments, *layout], environment) as command:
        yield command


def _make_runs(folder: Path, older: Mapping[str, str]) -> None:
    """Both instruction sets are in use from the start, so that they compile side by side."""
    processor = "instruction set: .*"
    with _training(folder, "unbroken", "unbroken", (), {}) as unbroken:
        with _training(folder, "broken", "before", FIRST_LAYOUT, older) as before:
            while before.process.poll() is None and not has_work_to_lose(folder / "broken"):
                time.sleep(0.02)
            if before.process.poll() is None:
                before.kill_a_rank()
            loss = before.said(r"rank \d died of SIGKILL", status=1)
        print(f"broken: {(first := before.said(processor, status=1))}")
        print(f"broken: {loss} after step {KILLED_AFTER}")
        with _training(folder, "broken", "after", SECOND_LAYOUT, {}) as after:
            print(f"broken: {after.said('resumed from .*')}")
        print(f"broken: {(second := after.said(processor))}")
        print(f"unbroken: {unbroken.said(processor)}")
    if first == second:
        sys.exit("the instruction set has not changed; unset NUMBA_CPU_NAME and its like")


def _print_comparison(folder: Path) -> bool:
    from rl_megatron._commands.digests import compare, digest_run

    runs = {name: digest_run(folder / name) for name in ("unbroken", "broken")}
    print(f"\n{'step':6}{'reward':16}weights of both runs")
    for step in range(1, 1 + sum(key.startswith("weights_digest") for key in runs["unbroken"])):
        rewards, weights = (
            [run[f"{name} (step {step})"] for run in runs.values()]
            for name in ("reward", "weights_digest")
        )
        shown = " ".join(f"{float(reward):.3f}" for reward in rewards)
        print(f"{step:<6}{shown:16}" + " ".join(f"{int(digest):012x}" for digest in weights))
    print("\nevery answer, reward, metric, weight and Adam moment:")
    return compare({name: run.copy for name, run in runs.items()}, "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/proof"), help="its runs are replaced"
    )
    folder = parser.parse_args().out
    for name in ("unbroken", "broken"):
        shutil.rmtree(folder / name, ignore_errors=True)
    write_model(folder / "model")
    _make_runs(folder, older := older_processor())
    with Command(folder / "replay.log", ["replay", folder / "broken", *REPLAY], older) as replay:
        is_same = _print_comparison(folder)
        print("\nreplay, on one rank with the first instruction set:", flush=True)
        print(replay.said("step . agrees with the log"))
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
