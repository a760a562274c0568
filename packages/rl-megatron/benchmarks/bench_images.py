"""A GRPO step on pictures beside TRL's `GRPOTrainer`, on the same model, dtype and cores.

Each prompt has a picture of its own and a group of 8 answers. Both keep the tower frozen, and both
start from the pictures' pixels. Each row is a process of its own, and times its second step.
"""

import argparse
import tempfile
import time

import numpy as np
from workloads import in_new_process

GROUP_SIZE = 8
QUESTION = "Describe this picture."


def pictures(count):
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), np.uint8)
    return [Image.fromarray(each).resize((640, 480)) for each in noise]


def processor_settings(options):
    side = {"longest_edge": options.side}
    tokens = (options.side // 64) ** 2
    sizes = {"size": side, "max_image_size": side, "image_seq_len": tokens}
    return sizes | {"do_image_splitting": False}


def time_lockstep(options, exact):
    from rl_envs import Image
    from rl_megatron import Request, Sample, Trainer, TrainerConfig

    images = {"processor": processor_settings(options)}
    trainer = Trainer(TrainerConfig(model=options.model, exact=exact, images=images))

    def step(shown, length):
        requests = []
        for image in map(Image, shown):
            message = {"role": "user", "content": "<image>" + QUESTION, "images": [image]}
            prompt = trainer.algorithm.encode([message])
            requests.append(Request(prompt, range(GROUP_SIZE), length, 1, 1, images=[image]))
        samples = [
            Sample([*asked.prompt, *x.tokens], len(x.tokens), at % 2, group, images=asked.images)
            for group, answers in enumerate(trainer.sample(requests))
            for asked in [requests[group]]
            for at, x in enumerate(answers)
        ]
        trainer.update(samples)
        return sum(sample.response_length for sample in samples)

    *shown, other = pictures(options.groups + 1)
    step([other], 2)  # loads the kernels
    started = time.perf_counter()
    tokens = step(shown, options.length)
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


def time_trl(options, batch_size):
    import datasets
    import torch
    import transformers
    import trl

    marks = []
    lengths = []

    def rewards(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [at % 2 for at in range(len(completion_ids))]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_args, **_kwargs):
            marks.append(time.perf_counter())

        def on_step_end(self, *_args, **_kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    model = transformers.AutoModelForImageTextToText.from_pretrained(
        options.model, dtype=torch.float32
    )
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    rows = {
        "prompt": [[{"role": "user", "content": QUESTION}]] * (2 * options.groups),
        "image": pictures(2 * options.groups),
    }
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=2,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=options.groups * GROUP_SIZE // batch_size,
            num_generations=GROUP_SIZE,
            max_completion_length=options.length,
            loss_type="grpo",
            gradient_checkpointing=False,  # on by default, and slower
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=model,
            args=config,
            processing_class=transformers.AutoProcessor.from_pretrained(
                options.model, padding_side="left", **processor_settings(options)
            ),
            reward_funcs=rewards,
            train_dataset=datasets.Dataset.from_dict(rows),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return {"seconds": marks[3] - marks[2], "tokens": sum(lengths[len(lengths) // 2 :])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--groups", type=int, default=1, help=f"of {GROUP_SIZE} answers")
    parser.add_argument("--length", type=int, default=32, help="the most tokens in an answer")
    parser.add_argument("--side", type=int, default=512, help="of a picture's one tile, in pixels")
    parser.add_argument("--trl-batch-sizes", type=int, nargs="+", default=[4])
    options = parser.parse_args()
    if options.quick:
        options.groups, options.length, options.side = 1, 4, 64

    def row(name, work, setting):
        found = in_new_process(work, options, setting)
        cells = f"{found['seconds']:.1f} s | {found['tokens']:,} | {found['peak']:.2f} GiB"
        print(f"| {name} | {cells} |", flush=True)
        return found["seconds"]

    print(f"| A step of {options.groups} × {GROUP_SIZE} answers | Time | Tokens drawn | Memory |")
    print("| --- | --- | --- | --- |")
    ours = row("Lockstep", time_lockstep, False)
    exact = row("Lockstep, exact", time_lockstep, True)
    theirs = min(row(f"TRL, batch size {n}", time_trl, n) for n in options.trl_batch_sizes)
    print(f"\n{theirs / ours:.2f}× as fast as TRL's fastest, and {theirs / exact:.2f}× when exact")


if __name__ == "__main__":
    main()
