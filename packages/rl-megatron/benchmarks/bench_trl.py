"""GRPO beside TRL's `GRPOTrainer`, on the same model, dtype and cores.

First one update on the same rollouts, then one whole step that samples its own. Each row is a
process of its own, and Lockstep has its default settings unless the row says otherwise.

Each makes two steps, of which the faster counts. Adam's state takes memory only from the end of the
first, so both peaks are given.
"""

import argparse
import random
import tempfile
import time

from workloads import MODEL, in_new_process, make_samples, peak_memory

GROUP_SIZE, PROMPT = 8, 64


def write_endless_model(model, folder):
    """Its answers never end early, as TRL's below."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model)
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    return {}


def time_lockstep(options, samples, prompts, layout):
    """With `prompts`, whole steps; without, updates on `samples`."""
    from rl_megatron import Request, Sample, Trainer, TrainerConfig

    trainer = Trainer(TrainerConfig(model=options.folder, dtype=options.dtype, layout=layout))
    steps = []
    for _ in range(options.steps):
        started = time.perf_counter()
        if prompts:
            requests = [Request(x, range(GROUP_SIZE), options.length, 1, 1) for x in prompts]
            samples = [
                Sample(prompts[group] + answer.tokens, options.length, answer.tokens[0] % 2, group)
                for group, answers in enumerate(trainer.sample(requests))
                for answer in answers
            ]
        norm = trainer.update(samples)["grad_norm"]
        steps.append((time.perf_counter() - started, peak_memory(), norm))
    return summary(*zip(*steps, strict=True))


def summary(seconds, peaks, norms):
    return {"seconds": min(seconds), "first_peak": peaks[0], "grad_norm": norms[0]}


def time_trl(options, samples, prompts, batch_size):
    import datasets
    import torch
    import transformers
    import trl

    def rollouts(_prompts, _trainer):
        return {
            "prompt_ids": [s.tokens[: -s.response_length] for s in samples],
            "completion_ids": [s.tokens[-s.response_length :] for s in samples],
            "logprobs": None,
        }

    def rewards(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids] if prompts else [s.reward for s in samples]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_args, **_kwargs):
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_args, **_kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[-1] += time.perf_counter()
            peaks.append(peak_memory())

    seconds, peaks, texts = [], [], ["unused"] * len(samples)
    if prompts:
        texts = transformers.AutoTokenizer.from_pretrained(options.model).batch_decode(prompts)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=len(samples) // batch_size,
            num_generations=GROUP_SIZE,
            max_completion_length=options.length if prompts else 1024,
            generation_kwargs={"min_new_tokens": options.length},  # so both draw as many tokens
            loss_type="grpo",
            gradient_checkpointing=False,  # on by default, and slower
            model_init_kwargs={"dtype": getattr(torch, options.dtype)},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=options.model,
            args=config,
            reward_funcs=rewards,
            train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
            rollout_func=None if prompts else rollouts,
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return summary(seconds, peaks, [trainer.state.log_history[0]["grad_norm"]])


def stable_prompts(model, count):
    """Random prompts of whole words, which TRL will encode to the same ids again."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    texts = tokenizer.batch_decode([[token] for token in range(300, 1000)])
    words = [300 + at for at, text in enumerate(texts) if text[0] == " " and text[1:].isalpha()]
    return [rng.choices(words or range(300, 1000), k=PROMPT) for _ in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--groups", type=int, default=2, help=f"of {GROUP_SIZE} answers")
    parser.add_argument("--length", type=int, default=64, help="of a whole step's answers")
    parser.add_argument("--trl-batch-sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", choices=["update", "step"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as options.folder:
        in_new_process(write_endless_model, options.model, options.folder)
        compare(options)


def compare(options):
    if options.quick:
        options.groups, options.length, options.trl_batch_sizes = 1, 4, [4]
    rng, count = random.Random(0), options.groups * GROUP_SIZE
    lengths = [max(1, int(rng.lognormvariate(4.5, 0.8))) for _ in range(count)]
    samples = make_samples([4] * count if options.quick else lengths, PROMPT, GROUP_SIZE)

    def row(name, work, prompts, setting):
        found = in_new_process(work, options, samples, prompts, setting)
        memory = f"{found['first_peak']:.2f} GiB | {found['peak']:.2f} GiB"
        cells = f"{found['seconds']:.1f} s | {memory} | {found['grad_norm']:.4f}"
        print(f"| {name} | {cells} |", flush=True)
        return found

    for title, prompts in (
        (
            f"An update on {sum(sample.response_length for sample in samples):,} response tokens",
            None,
        ),
        (
            f"A step of {count} × {options.length} tokens",
            stable_prompts(options.model, options.groups),
        ),
    ):
        if options.only == ("update" if prompts else "step"):
            continue
        print(f"\n| {title} | Time | Memory, one step | Memory | Gradient norm |")
        print("| --- " * 5 + "|")
        ours = row("Lockstep", time_lockstep, prompts, {})
        if not (prompts or options.quick or options.only):
            row("Lockstep, sharing no prompts", time_lockstep, prompts, {"share_prompts": False})
        theirs = [
            row(f"TRL, batch size {n}", time_trl, prompts, n) for n in options.trl_batch_sizes
        ]
        seconds, peak = (min(found[key] for found in theirs) for key in ("seconds", "peak"))
        print(
            f"\n{seconds / ours['seconds']:.2f}× as fast as TRL's fastest, "
            f"in {ours['peak'] / peak:.2f}× the memory of its leanest"
        )


if __name__ == "__main__":
    main()
