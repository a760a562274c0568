"""An update of a mixture of experts beside the same one in `transformers`, with nothing shared.

The model has random weights, and the shapes of granite-3.1-1b-a400m but for its depth. The samples
are equally long, so `transformers` has no padding. It runs with each of its ways to compute
experts, and with torch's fused Adam.
"""

import argparse
import tempfile
import time

from workloads import in_new_process, make_samples

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "vocab_size": 49155,
    "tie_word_embeddings": True,
}
TOY = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 1000}
PROMPT, RESPONSE = 32, 224


def best_of(update, options):
    """Seconds, after an update that loads the kernels and makes Adam's state."""
    update(make_samples([4, 4], 4, 1))
    samples, seconds = make_samples([RESPONSE] * options.samples, PROMPT, 1), []
    for _ in range(options.updates):
        start = time.perf_counter()
        update(samples)
        seconds.append(time.perf_counter() - start)
    return {"seconds": min(seconds)}


def lockstep(folder, options, exact):
    from rl_megatron import Trainer, TrainerConfig

    settings = {"layout": {"share_prompts": exact}, "algorithm": {"name": "reinforce_pp"}}
    config = TrainerConfig(model=folder, dtype=options.dtype, exact=exact, **settings)
    return best_of(Trainer(config).update, options)


def plain(folder, options, experts):
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation=experts).to(device)
    adam = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)

    def update(samples):
        tokens, count = (
            torch.tensor([x.tokens for x in samples]).to(device),
            samples[0].response_length,
        )
        rewards = torch.tensor([[sample.reward] for sample in samples], device=device)
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            logits = model(tokens, logits_to_keep=count + 1, use_cache=False).logits[:, :-1]
        scores = logits.float().log_softmax(-1).gather(2, tokens[:, -count:, None])[..., 0]
        ratio, advantages = (
            (scores - scores.detach()).exp(),
            (rewards - rewards.mean()) / rewards.std(),
        )
        (-torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        model.lm_head.weight[0, 0].item()  # waits for a GPU

    return best_of(update, options)


def write_model(folder, options):
    import transformers

    shape = SHAPE | (TOY if options.quick else {}) | {"num_hidden_layers": options.layers}
    config = transformers.AutoConfig.for_model("granitemoe", **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="toy widths")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_model, folder, options)
        rows = {
            "transformers, a loop over experts": in_new_process(plain, folder, options, "eager"),
            "transformers, grouped_mm": in_new_process(plain, folder, options, "grouped_mm"),
        }
        fastest = min(row["seconds"] for row in rows.values())
        rows["Lockstep"] = in_new_process(lockstep, folder, options, False)
        rows["Lockstep, exact"] = in_new_process(lockstep, folder, options, True)
    print("| | update, s | speed | peak memory, GiB |\n| --- | --- | --- | --- |")
    for name, row in rows.items():
        seconds = row["seconds"]
        print(f"| {name} | {seconds:.2f} | {fastest / seconds:.2f}x | {row['peak']:.2f} |")


if __name__ == "__main__":
    main()
