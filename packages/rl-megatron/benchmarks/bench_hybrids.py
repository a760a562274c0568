"""Updates and sampling of models with recurrent layers, beside `transformers`, with nothing shared.

Each has random weights, four layers at a published model's widths, and that share of its
vocabulary, so that the output layer costs what it does in the whole model. The samples are equally
long, so `transformers` has no padding, and it runs with torch's fused Adam.
"""

import argparse
import random
import tempfile
import time

from workloads import in_new_process, make_samples

PROMPT = 16  # tokens before a sampled answer
NO_END = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None}
LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
MODELS = {
    "Qwen3.5-0.8B": LAYERS
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320 * 4 // 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "granite-4.0-h-350m": LAYERS
    | {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352 * 4 // 32,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "tie_word_embeddings": True,
    },
}
TOY = {
    "hidden_size": 96,
    "intermediate_size": 32,
    "shared_intermediate_size": 32,
    "vocab_size": 1000,
}


def measure(update, sample, options):
    """The seconds of each, after short calls that load the kernels and make Adam's state."""
    prompt = options.length // 8
    samples = make_samples([options.length - prompt] * options.samples, prompt, 1)
    draw = random.Random(0).choices

    def seconds(run, *arguments):
        clock = time.process_time if options.cpu_time else time.perf_counter
        start = clock()
        run(*arguments)
        return clock() - start

    def prompts():  # new ones each time, so that no cache helps
        return [draw(range(1000), k=PROMPT) for _ in range(options.answers)]

    update(make_samples([4, 4], 4, 1))
    sample(prompts()[:2], 4)
    return {
        "update": min(seconds(update, samples) for _ in range(options.updates)),
        "sampling": seconds(sample, prompts(), options.new_tokens),
    }


def lockstep(folder, options, exact):
    from rl_megatron import Request, Trainer, TrainerConfig

    settings = {"layout": {"share_prompts": exact}, "algorithm": {"name": "reinforce_pp"}}
    trainer = Trainer(TrainerConfig(model=folder, dtype=options.dtype, exact=exact, **settings))

    def sample(prompts, count):
        trainer.sample([Request(x, [seed], count, 1.0, 1.0) for seed, x in enumerate(prompts)])

    return measure(trainer.update, sample, options)


def plain(folder, options):
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    sampler = AutoModelForCausalLM.from_pretrained(folder, dtype=options.dtype).to(device)
    adam = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)

    def update(samples):
        tokens = torch.tensor([sample.tokens for sample in samples], device=device)
        count = samples[0].response_length
        rewards = torch.tensor([[sample.reward] for sample in samples], device=device)
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            logits = model(tokens, logits_to_keep=count + 1, use_cache=False).logits[:, :-1]
        scores = logits.float().log_softmax(-1).gather(2, tokens[:, -count:, None])[..., 0]
        (-scores * (rewards - rewards.mean()) / rewards.std()).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        model.lm_head.weight[0, 0].item()  # waits for a GPU

    def sample(prompts, count):
        ids = torch.tensor(prompts, device=device)
        sampler.generate(ids, do_sample=True, top_k=0, max_new_tokens=count).cpu()

    return measure(update, sample, options)


def write_model(folder, shape):
    import transformers

    config = transformers.AutoConfig.for_model(**shape | NO_END)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=2, help="in an update")
    parser.add_argument("--length", type=int, default=1024, help="of each of those")
    parser.add_argument("--answers", type=int, default=32, help="to sample at once")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--updates", type=int, default=2, help="of which the best counts")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    if options.quick:
        vars(options).update(length=32, answers=2, new_tokens=4, updates=1)
    print("| | update, s | speed | sampling, tokens/s | speed | peak memory, GiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_model, folder, MODELS[model] | (TOY if options.quick else {}))
            rows = {
                "transformers": (theirs := in_new_process(plain, folder, options)),
                "Lockstep": in_new_process(lockstep, folder, options, False),
                "Lockstep, exact": in_new_process(lockstep, folder, options, True),
            }
        for name, row in rows.items():
            update, sampling = row["update"], row["sampling"]
            print(
                f"| {model}: {name} | {update:.2f} | {theirs['update'] / update:.2f}× "
                f"| {options.answers * options.new_tokens / sampling:.0f} "
                f"| {theirs['sampling'] / sampling:.2f}× | {row['peak']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
