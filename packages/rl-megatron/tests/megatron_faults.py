"""An exact run with turns and a lag, and commands to signal, kill or starve of disk."""

import contextlib
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import time
import traceback

import psutil
from megatron_fixtures import PRELOAD, add_tokenizer, make_model, model_bytes, read_metrics

from rl_megatron.cli import main
from rl_testing import run_ranks

STEPS, WORDS = 4, 12
CONFIG = f"""
model = "model"
out = "out"
steps = {STEPS}
eval_every = 2
save_every = 2
save_rollouts = true
exact = true
exact_chunk = 8
optimizer.lr = 2e-2
algorithm.kl_coef = 0.1

[data]
prompts = "prompts.jsonl"
eval_prompts = "held_out.jsonl"
env = "task.py:Guess"
reward = "task.py:brevity"

[sampling]
prompts_per_step = 2
group_size = 3
max_new_tokens = 2
max_turns = 2
top_p = 0.9
lag = 1
"""
# With HANG set to a label, its reward never returns once HANG_AFTER steps are logged.
TASK = """
import os, pathlib, time

class Guess:
    def __init__(self, label):
        self.label = label

    def step(self, response):
        return (" w4 ", 1.0, True) if self.label in response.split() else (" w3 ", 0.0, False)

def brevity(response, label):
    log = pathlib.Path(os.environ.get("OUT", ""), "metrics.jsonl")
    if label in os.environ.get("HANG", "").split() and log.exists():
        if log.read_text().count("\\n") >= int(os.environ["HANG_AFTER"]):
            print("hanging in", os.getpid(), flush=True)
            time.sleep(600)
    return -len(response) / 10
"""
TRAINED, HELD_OUT = ["w5", "w6", "w7", "w8", "w9"], ["w10", "w11"]


def write_task(folder):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    shape |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": WORDS}
    add_tokenizer(make_model(folder / "model", "llama", **shape), WORDS)
    for name, labels in (("prompts", TRAINED), ("held_out", HELD_OUT)):
        rows = [json.dumps({"prompt": f"w3 {label}", "label": label}) + "\n" for label in labels]
        (folder / f"{name}.jsonl").write_text("".join(rows))
    (folder / "task.py").write_text(TASK)
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"


def results(out):
    """All that a fault must not change."""
    files = [
        out / "samples.jsonl",
        out / "eval_samples.jsonl",
        *sorted((out / "rollouts").iterdir()),
    ]
    # A row names its prompt's file, which a test may have copied.
    texts = [re.sub(r'"file": "[^"]*/', '"file": "', path.read_text()) for path in files]
    return read_metrics(out), texts, model_bytes(out)


def leftovers(out):
    kept = ".lock", ".started-by", ".written.json"
    return [path.name for path in out.rglob(".*") if path.name not in kept]


def warm(function, *arguments, timeout=240):
    """Call it in a process that has the slow imports behind it, and so can fork `Job`s."""
    options = {"backend": None, "preload": PRELOAD, "timeout": timeout}
    return run_ranks(function, 1, args=arguments, **options)[0]


class Job:
    """A forked `rl-megatron` in a process group of its own. It forks its ranks in turn."""

    def __init__(self, *arguments, entry=main, **environment):
        source, sink = os.pipe()
        if not (pid := os.fork()):
            _run(entry, list(map(str, arguments)), environment, sink)
        os.close(sink)
        self.process, self.output = psutil.Process(pid), ""
        self._reader = threading.Thread(target=self._read, args=(source,), daemon=True)
        self._reader.start()

    def _read(self, source):
        with open(source, errors="replace") as lines:
            for line in lines:
                self.output += line

    def wait_for(self, text):
        """Whether it printed this before it ended."""
        while text not in self.output and self._reader.is_alive():
            time.sleep(0.002)
        return text in self.output

    def members(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def signal_all(self, number):
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def fill_disk(self, room):
        """From now on, none of its files can grow past this size."""
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (room, room))

    def status(self, seconds=120):
        """Once the command and all its ranks have ended, as each holds the pipe."""
        self._reader.join(seconds)
        if self._reader.is_alive():
            self.signal_all(signal.SIGKILL)
            raise AssertionError(f"still running after {seconds} s:\n{self.output}")
        return self.process.wait()


def _run(entry, arguments, environment, sink):
    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in (1, 2):
            os.dup2(sink, descriptor)
        sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
        os.environ.update({name: str(value) for name, value in environment.items()})
        os.environ.pop("RANK", None)
        forking = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda _=None: forking
        status = entry(arguments) or 0
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
