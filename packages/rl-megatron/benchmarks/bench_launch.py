"""What a call through `launch` adds, beside a bare call of a Ray actor on the same cluster.

With RAY_ADDRESS set it also measures ranks on that cluster.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from bench_run import make_model

import rl_megatron
from rl_megatron import Sample, TrainerConfig


class Empty:
    def nothing(self):
        return 0


def show(name, call, count):
    call()
    times = []
    for _ in range(count):
        started = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - started))
    slowest = statistics.quantiles(times, n=100)[-1]
    print(f"  {name:<34} median {statistics.median(times):5.2f} ms, p99 {slowest:5.2f}", flush=True)


def measure(model, launcher, dp, count):
    samples = [Sample.unscored([5 + at % 50] * 256, 128) for at in range(64)]
    config = TrainerConfig(model=str(model), layout={"dp": dp})
    print(f"{launcher}, {dp} ranks")
    with rl_megatron.launch(config, launcher=launcher) as trainer:
        show("a call that does nothing", lambda: trainer.step, count)

        def with_a_batch():
            # It is refused before any work, so this is the way there and an error's way back.
            try:
                trainer.sample_scores(samples, cache=True)
            except rl_megatron.InputError:
                return

        show("the same with 64 × 256 tokens", with_a_batch, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few calls")
    count = 5 if parser.parse_args().quick else 500
    with tempfile.TemporaryDirectory() as folder:
        make_model(model := Path(folder) / "small", 16, 1, 100)
        measure(model, "local", 2, count)
        if "RAY_ADDRESS" in os.environ:
            import ray

            measure(model, "ray", 2, count)
            actors = [ray.remote(Empty).options(num_cpus=1).remote() for _ in range(2)]
            show("two bare actors", lambda: ray.get([x.nothing.remote() for x in actors]), count)


if __name__ == "__main__":
    main()
