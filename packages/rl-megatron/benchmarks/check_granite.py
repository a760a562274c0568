"""A real mixture of experts: its log-probabilities beside `transformers`', then LoRA at EP 2.

It downloads 2.7 GB, and needs about 8 GiB of memory.
"""

import time

from workloads import in_new_process

from rl_megatron import Request, Sample, TrainerConfig

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
HELD_OUT, STEPS = "Canada", 5


def prompt(tokenizer, country):
    messages = [{"role": "system", "content": "Answer briefly."}]
    messages.append({"role": "user", "content": f"What is the capital of {country}?"})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def with_transformers(samples):
    import torch
    from transformers import AutoModelForCausalLM

    model, found = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for tokens in (torch.tensor(sample.tokens) for sample in samples):
        with torch.no_grad():
            table = model(tokens[None]).logits[0, :-1].log_softmax(1)
        found += table.gather(1, tokens[1:, None]).flatten().tolist()
    return {"log_probs": found}


def with_lockstep(whole, lessons, question):
    from rl_megatron import Trainer

    settings = {"algorithm": {"name": "sft"}, "optimizer": {"lr": 1e-3}, "lora": {"rank": 8}}
    trainer = Trainer(TrainerConfig(model=MODEL, layout={"dp": 2, "ep": 2}, **settings))

    def answer():
        return trainer.sample([Request(question, [0], 12, 0, 1)])[0][0].tokens

    log_probs, before = trainer.policy.forward(whole).tolist(), answer()
    return log_probs, before, [trainer.update(lessons) for _ in range(STEPS)], answer()


def main():
    import torch
    from transformers import AutoTokenizer

    from rl_testing import run_ranks

    tokenizer, lessons = AutoTokenizer.from_pretrained(MODEL), []
    for country, capital in CAPITALS.items():
        reply = [*tokenizer.encode(f"Arr, {capital} it be!"), tokenizer.eos_token_id]
        lessons.append(Sample.unscored(prompt(tokenizer, country) + reply, len(reply)))
    whole = [Sample.unscored(sample.tokens, len(sample.tokens) - 1) for sample in lessons]
    expected, start = in_new_process(with_transformers, whole)["log_probs"], time.perf_counter()
    arguments = whole, lessons, prompt(tokenizer, HELD_OUT)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    ranks = run_ranks(with_lockstep, 2, args=arguments, backend=backend, timeout=1800)
    found, before, steps, after = ranks[0]
    gap = max(abs(one - other) for one, other in zip(found, expected, strict=True))
    print(f"{len(found)} log-probabilities, at most {gap:.1e} from those of transformers")
    print(f"before: {tokenizer.decode(before)!r}")
    for row in steps:
        shown = ("loss", "expert_load", "idle_experts", "update_seconds", "peak_memory_gib")
        print(f"step {row['step']}: " + ", ".join(f"{name} {row[name]:.2f}" for name in shown))
    print(f"after: {tokenizer.decode(after)!r}\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
