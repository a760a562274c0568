"""Stands in for the Python of vLLM's environment: it takes that command line, and serves.

Flags of its own, for `sampling.server_args`: with `--dies-at V` its first process dies at the first
request of version V. It writes what it is told into its log, and starts a child that would outlive
it, as the real ones do.
"""

import argparse
import os
import subprocess
import sys
import threading
from pathlib import Path


def fake_server_python(folder):
    """A program for `sampling.server_python`."""
    (program := Path(folder) / "python").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n'
    )
    program.chmod(0o755)
    return program


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--port", "--dies-at", "--tensor-parallel-size"):
        parser.add_argument(flag, type=int)
    for flag in ("--enable-lora", "--return-sampling-mask"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--marks", type=Path)
    options, others = parser.parse_known_args()
    if "--mistyped" in others:
        parser.error("unrecognized arguments: --mistyped")
    return options, others[others.index("serve") + 1]


def main():
    options, model = parse()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(f"processes {os.getpid()} {child.pid}", flush=True)
    assert "RANK" not in os.environ

    import torch
    from megatron_server import Server
    from rl_clients_vllm import WeightReceiver  # it is on the path that the run gives

    class Worker(WeightReceiver):
        rank = 0

    class Program(Server):
        is_asleep = False

        def receive(self, method, arguments):
            if method == "rl_receive":
                for name, shape in zip(arguments["names"], arguments["shapes"], strict=True):
                    worker._rl_group.broadcast([tensor := torch.empty(shape)]).wait()
                    self.model.load_state_dict({name: tensor}, strict=False)
            elif method in ("rl_join", "rl_leave"):
                getattr(worker, method)(**arguments)
            return {}

        def reply(self, path, body):
            name = body.get("method", path.partition("?")[0])
            is_draw = "seed" in body.get("sampling_params", ())
            print(f"call {'draw' if is_draw else name} at {self.label}", flush=True)
            self.is_asleep = {"/sleep": True, "/wake_up": False}.get(name, self.is_asleep)
            assert not (self.is_asleep and name in ("reload_weights", "/inference/v1/generate"))
            if is_draw and self.label == str(options.dies_at) and not options.marks.exists():
                options.marks.touch()
                os._exit(3)
            return super().reply(path, body)

    worker = Worker()
    server = Program(model, key=os.environ["VLLM_API_KEY"], port=options.port)
    server.takes_adapters, server.receiver = options.enable_lora, server.receive
    server.returns_kept_ids = options.return_sampling_mask
    threading.Event().wait()


if __name__ == "__main__":
    main()
