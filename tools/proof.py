"""Two runs of examples/proof side by side: one unbroken, one killed and resumed at another layout.

It needs no network. With GPUs it needs four.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from workspace import ROOT

from rl_megatron._commands.digests import compare, digest_run

CONFIG = ROOT / "examples" / "proof" / "run.toml"
FIRST_LAYOUT = ("--dp", "2", "--tp", "2", "--ep", "2", "--distributed-optimizer")
SECOND_LAYOUT = ("--cp", "2", "--pp", "2")
KILLED_AFTER = 3  # a step later than the first checkpoint, so work is lost

_WORDS = [
    "?",
    "<s>",
    "</s>",
    *["user", "assistant", "guess", "the", "digit", "after", "higher", "lower"],
]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def write_model(folder: Path, family: str, **shape: Any) -> Path:
    """A tiny random model that knows the game's words."""
    import tiny_inputs

    words, special = (
        [*_WORDS, *"0123456789"],
        {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
    )
    shape = {"num_hidden_layers": 2, "head_dim": 8, "initializer_range": 0.1} | special | shape
    tiny_inputs.write_model(folder, family, words, _TEMPLATE, **shape)
    return folder


def has_work_to_lose(out: Path) -> bool:
    saved, log = any(out.glob("checkpoints/step-*")), out / "metrics.jsonl"
    return saved and log.read_text().count("\n") >= KILLED_AFTER


def _start(folder: Path, name: str, *flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "rl_megatron", "train", str(CONFIG), "--resume", *flags]
    command += ["--model", str(folder / "model"), "--out", str(folder / name)]
    print(f"{name}: started at {' '.join(flags) or 'one rank'}", flush=True)
    with (folder / f"{name}.log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, process_group=0)


def _run_both(folder: Path) -> bool:
    runs = [_start(folder, "unbroken"), _start(folder, "broken", *FIRST_LAYOUT)]
    try:
        while not has_work_to_lose(folder / "broken"):
            if runs[1].poll() is not None:
                return False
            time.sleep(0.02)
        os.killpg(runs[1].pid, signal.SIGKILL)
        runs[1].wait()
        print(f"broken: killed with SIGKILL after step {KILLED_AFTER}", flush=True)
        runs[1] = _start(folder, "broken", *SECOND_LAYOUT)
        return not any(run.wait() for run in runs)
    finally:
        for run in runs:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/proof"), help="its runs are replaced"
    )
    folder = parser.parse_args().out
    for name in ("unbroken", "broken"):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / f"{name}.log").unlink(missing_ok=True)
    write_model(folder / "model", "qwen3_moe", **MIXTURE)
    if not _run_both(folder):
        sys.exit(f"a run failed; its log is in {folder}")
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
    sys.exit(not compare({name: run.copy for name, run in runs.items()}, "run"))


if __name__ == "__main__":
    main()
