"""DPO beside TRL's `DPOTrainer`, on the same model, pairs, dtype and cores.

Each row is a process of its own, which makes two steps on the same pairs: the first meets them
new, so the reference must score them, and the second is a later epoch's.
"""

import argparse
import random
import tempfile
import time

from workloads import MODEL, in_new_process


def time_lockstep(options, pairs, max_tokens):
    from rl_megatron import Sample, Trainer, TrainerConfig

    config = TrainerConfig(
        model=options.model,
        dtype=options.dtype,
        algorithm={"name": "dpo"},
        layout={"max_tokens": max_tokens},
    )
    trainer = Trainer(config)
    trainer.policy.forward([Sample.unscored([5, 6], 1)])  # loads the kernels
    samples = [
        Sample.unscored(pair["prompt_ids"] + pair[side], len(pair[side]))
        for pair in pairs
        for side in ("chosen_ids", "rejected_ids")
    ]
    first, second = trainer.update(samples), trainer.update(samples)
    times = {"new": first["update_seconds"], "seen": second["update_seconds"]}
    return times | {"grad_norm": first["grad_norm"]}


def time_trl(options, pairs, batch_size, precompute):
    import datasets
    import torch
    import transformers
    import trl

    def now():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_args, **_kwargs):
            marks.append(now())

        on_step_end = on_step_begin

    class Trainer(trl.DPOTrainer):
        reference_seconds = 0.0

        def _prepare_dataset(self, dataset, *_args, **_kwargs):
            return dataset  # it holds ids already

        def compute_ref_log_probs(self, *args):
            started = now()
            scores = super().compute_ref_log_probs(*args)
            self.reference_seconds += now() - started
            return scores

    marks = []
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            output_dir=folder,
            max_steps=2,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=len(pairs) // batch_size,
            precompute_ref_log_probs=precompute,
            max_length=None,
            gradient_checkpointing=False,  # on by default, and slower
            model_init_kwargs={"dtype": getattr(torch, options.dtype)},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        datasets.Dataset.from_list(pairs).save_to_disk(folder + "/pairs")  # for TRL's cache
        rows = datasets.load_from_disk(folder + "/pairs")
        trainer = Trainer(options.model, args=config, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return {
        "new": marks[1] - marks[0] + trainer.reference_seconds,
        "seen": marks[3] - marks[2],
        "grad_norm": trainer.state.log_history[0]["grad_norm"],
    }


def make_pairs(count, prompt, answer):
    """Random ids, in lengths that are log-normal around these medians."""
    rng = random.Random(0)

    def draw(median):
        length = max(1, round(median * rng.lognormvariate(0, 0.5)))
        return [rng.randrange(20, 1000) for _ in range(length)]

    medians = {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": answer}
    return [{key: draw(median) for key, median in medians.items()} for _ in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=100, help="the median of its tokens")
    parser.add_argument("--answer", type=int, default=50, help="the median of its tokens")
    parser.add_argument("--max-tokens", type=int, nargs="*", default=[2048, 256])
    parser.add_argument("--trl-batch-sizes", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--trl-precomputed-batch-sizes", type=int, nargs="*", default=[1, 2])
    options = parser.parse_args()
    pairs = make_pairs(
        options.pairs, *((4, 2) if options.quick else (options.prompt, options.answer))
    )
    prompts, *answers = (sum(len(pair[key]) for pair in pairs) for key in pairs[0])
    print(f"{len(pairs)} pairs, with {prompts:,} tokens of prompts and {sum(answers):,} of answers")
    print(
        "\n| | New pairs | A later epoch | Memory | Gradient norm |"
        + "\n| --- "
        + "| --- " * 4
        + "|"
    )

    def row(name, work, *settings):
        found = in_new_process(work, options, pairs, *settings)
        cells = "{new:.1f} s | {seen:.1f} s | {peak:.2f} GiB | {grad_norm:.4f}".format(**found)
        print(f"| {name} | {cells} |", flush=True)

    for size in options.max_tokens:
        row(f"Lockstep, `max_tokens = {size}`", time_lockstep, size)
    for size in options.trl_batch_sizes:
        row(f"TRL, batch size {size}", time_trl, size, False)
    for size in options.trl_precomputed_batch_sizes:
        row(f"TRL, batch size {size}, `precompute_ref_log_probs`", time_trl, size, True)


if __name__ == "__main__":
    main()
