"""Test and measure Lockstep on one GPU, and write a Markdown report as it goes.

It needs no network, as its models have random weights. It ends within ten minutes, since each part
has its share of the time that is left. A part that fails does not stop the others.
"""

import argparse
import contextlib
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from workspace import ROOT

SECONDS = 570
# For `train` and `verify`: a real model's heads and tiles, in few layers.
WIDTHS: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
KERNEL_BENCHMARKS = [
    "rl-attention/benchmarks/bench_attention.py",
    "rl-attention/benchmarks/bench_recurrent.py",
    "rl-detcollective/benchmarks/bench_detcollective_exact_sum.py",
    "rl-detcollective/benchmarks/bench_detcollective_matmul.py",
    "rl-ppo-fused/benchmarks/bench_draw.py",
    "rl-ppo-fused/benchmarks/bench_gae.py",
    "rl-ppo-fused/benchmarks/bench_head.py",
    "rl-ppo-fused/benchmarks/bench_log_probs.py",
]


class Part(NamedTuple):
    name: str
    arguments: list[str]  # to Python
    weight: int = 1  # its claim on the time


class Outcome(NamedTuple):
    part: Part
    verdict: str
    seconds: float
    output: str


def parts(folder: Path, toy: bool) -> Iterator[Part]:
    """The most important first: whether it is right, then how fast."""
    dtype = ["--dtype", "float32" if toy else "bfloat16"]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda"]
    yield Part("cuda tests", [*tests, *_files_with_cuda_tests()], 8)
    model = ["--model", str(folder / "model"), *dtype]
    for name, mode in ("train", "--no-exact"), ("train --exact", "--exact"):
        run = [str(folder / "run.toml"), "--out", str(folder / mode.lstrip("-"))]
        yield Part(name, ["-m", "rl_megatron", "train", *run, *model, mode], 2)
    rollouts = ["--rollouts", str(folder / "rollouts.jsonl")]
    layouts = ["--layouts", "dp=1", "max_tokens=1,recompute=true", "dp=2", "tp=2", "cp=2", "pp=2"]
    yield Part("verify", ["-m", "rl_megatron", "verify", *model, *rollouts, *layouts], 5)
    quick = ["--quick"] if toy else []
    limits = "packages/rl-megatron/benchmarks/bench_limits.py"
    for name in ("8B", "0.6B", "hybrid", "mixture"):
        yield Part(name, [limits, "--models", name, *dtype, *quick], 4)
    # A verdict of its own, as a GPU can be right at every layout and still differ from a CPU.
    pinned = ["packages/rl-megatron/tests/megatron_pinned_runs.py", "ppo", "gspo", "dpo"]
    yield Part("float32 has the CPU's digest", pinned, 3)
    for script in KERNEL_BENCHMARKS:
        device = ["--device", "cpu" if toy else "cuda"]
        arguments = [f"packages/{script}", *device, *quick]
        if "recurrent" in script:  # each row starts a process, so one length must do
            arguments += ["--transformers", "--lengths", "3000"]
        yield Part(Path(script).stem, arguments, 2 if "recurrent" in script else 1)


def _files_with_cuda_tests() -> list[str]:
    """Collecting the others would take time, and libraries that an offline host lacks."""
    files = sorted(ROOT.glob("packages/*/tests/test_*.py"))
    return [str(x.relative_to(ROOT)) for x in files if "mark.cuda" in x.read_text()]


def run(part: Part, seconds: float) -> Outcome:
    started = time.monotonic()
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log.fileno(), "stderr": log.fileno()}
        command = [sys.executable, *part.arguments]
        job = subprocess.Popen(command, cwd=ROOT, env=variables, process_group=0, **streams)  # type: ignore[call-overload]
        try:
            verdict = f"FAILED with status {job.returncode}" if job.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # its ranks too
            job.wait()
        log.seek(0)
        return Outcome(part, verdict, time.monotonic() - started, log.read().strip()[-20_000:])


def report(device: str, outcomes: list[Outcome], folder: Path) -> str:
    libraries = ", ".join(f"{x} {version(x)}" for x in ("torch", "triton", "megatron-core"))
    lines = [f"# Lockstep on {device}", "", f"Python {platform.python_version()}, {libraries}.", ""]
    lines += ["| Part | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {each.part.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    if targets := [x for each in outcomes for x in re.findall("(?m)^target: (.*)", each.output)]:
        lines += ["", "| Target on an H100 | Here | Verdict |", "| --- | --- | --- |"]
        lines += [f"| {target} |" for target in targets]
    for each in outcomes:
        lines += ["", f"## {each.part.name}", "", "````console"]
        lines += [f"$ python {shlex.join(each.part.arguments)}", each.output, "````"]
    # Users send this to others, so it names none of their folders.
    text = "\n".join(lines) + "\n"
    for path, shown in ((folder, "$TMP"), (sys.prefix, "$PYTHON"), (ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{path}/", f"{shown}/")
    return text


def main(arguments: list[str] | None = None) -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--toy", action="store_true", help="try this script at toy sizes on a CPU")
    parser.add_argument("--only", nargs="+", metavar="PART", help="names from the report's table")
    options = parser.parse_args(arguments)

    import torch
    from tiny_inputs import write_model, write_rollouts, write_run

    if not options.toy and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. With --toy, the same parts run at toy sizes on a CPU")
    device = "a CPU, at toy sizes" if options.toy else torch.cuda.get_device_name()
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="lockstep-") as name:
        folder = Path(name)
        chosen = [x for x in parts(folder, options.toy) if x.name in (options.only or [x.name])]
        if unknown := set(options.only or ()) - {part.name for part in chosen}:
            sys.exit(f"--only: there is no part {', '.join(sorted(unknown))}")
        write_model(folder / "model", **{} if options.toy else WIDTHS)
        write_run(folder / "run.toml")
        write_rollouts(folder / "rollouts.jsonl")
        for at, part in enumerate(chosen):
            share = min(1, 2 * part.weight / sum(later.weight for later in chosen[at:]))
            outcomes.append(
                run(part, 300 if options.toy else share * (deadline - time.monotonic()))
            )
            print(f"{part.name}: {outcomes[-1].verdict}", flush=True)
            options.out.write_text(report(device, outcomes, folder))
    print(f"wrote {options.out}")
    return int(any(each.verdict != "ok" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
