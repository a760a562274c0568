"""One GRPO update beside TRL's `GRPOTrainer`: the same rollouts, model, dtype and cores.

TRL is no dependency of ours; `make bench-trl` supplies it. Neither side generates.
"""

import argparse
import importlib.util
import itertools
import random
import tempfile
import time

from workloads import MODEL, in_new_process, make_samples, time_updates

GROUP_SIZE = 8


def time_trl(samples: list, updates: int, batch_size: int) -> dict:
    import datasets
    import torch
    import transformers
    import trl

    def rollouts(_prompts: list, _trainer: object) -> dict:
        return {
            "prompt_ids": [s.tokens[: -s.response_length] for s in samples],
            "completion_ids": [s.tokens[-s.response_length :] for s in samples],
            "logprobs": None,
        }

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_args: object, **_kwargs: object) -> None:
            marks.append(time.perf_counter())

        def on_step_end(self, *_args: object, **_kwargs: object) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    marks: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=updates,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=len(samples) // batch_size,
            num_generations=GROUP_SIZE,
            max_completion_length=max(sample.response_length for sample in samples),
            loss_type="grpo",
            gradient_checkpointing=False,  # on by default, and slower
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=MODEL,
            args=config,
            reward_funcs=lambda **_: [sample.reward for sample in samples],
            train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * len(samples)}),
            rollout_func=rollouts,
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = min(end - start for start, end in zip(marks[::2], marks[1::2], strict=True))
    return {"seconds": seconds, "grad_norm": trainer.state.log_history[0]["grad_norm"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--prompt-length", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, nargs="*", default=[512, 2048])
    parser.add_argument("--trl-batch-sizes", type=int, nargs="*", default=[1, 2, 4])
    options = parser.parse_args()
    if importlib.util.find_spec("trl") is None:
        print("TRL is not installed, so only Lockstep runs; `make bench-trl` runs both")
        options.trl_batch_sizes = []
    generator = random.Random(0)
    lengths = [max(1, int(generator.lognormvariate(4.5, 0.8))) for _ in range(32)]
    samples = make_samples(lengths, options.prompt_length, GROUP_SIZE)
    print(f"{sum(lengths)} response tokens; prompts of {options.prompt_length}")

    def report(name: str, found: dict) -> dict:
        print(
            f"{name:48} {found['seconds']:6.2f} s  peak {found['peak']:5.2f} GiB  "
            f"gradient norm {found['grad_norm']:.4f}"
        )
        return found

    layouts = [{"max_tokens": tokens} for tokens in options.max_tokens]
    layouts += [layout | {"share_prompts": False} for layout in layouts[:1]]
    ours, theirs = [], []
    for layout, size in itertools.zip_longest(layouts, options.trl_batch_sizes):
        if layout:
            found = in_new_process(time_updates, samples, options.updates, {"layout": layout})
            named = ", ".join(f"{key} {value}" for key, value in layout.items())
            ours.append(report(f"Lockstep, {named}", found))
        if size:
            found = in_new_process(time_trl, samples, options.updates, size)
            theirs.append(report(f"TRL, batch size {size}", found))
    if ours and theirs:
        seconds, peak = (min(found[key] for found in theirs) for key in ("seconds", "peak"))
        print(
            f"The first row is {seconds / ours[0]['seconds']:.2f}x as fast as TRL's fastest, "
            f"in {ours[0]['peak'] / peak:.2f}x the memory of TRL's leanest"
        )


if __name__ == "__main__":
    main()
