"""The built-in sampler in exact mode with speculation, beside the same requests without it."""

import argparse
import itertools
import math
import time

from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rl_megatron import Learner, Request, TrainerConfig
from rl_megatron._config import Sampling
from rl_megatron._generate.engine import Engine
from rl_megatron._learner.learner import network_of

LETTER = """\
Dear Mr. Alvarez,

Thank you for your letter of 3 March about the roof of the village hall. The committee met on \
Tuesday and agreed that the slates on the north side must be replaced before winter. We have \
asked two builders for a price, and expect to hear from both by the end of the month. Until then \
the small kitchen will stay closed, because water has reached the wiring above the sink. The \
chess club will meet in the library, and the choir has been offered the school gym. If you know \
of anyone who could lend us a long ladder, Mr. Alvarez, please tell the caretaker, who is in the \
hall every morning except Sunday.

Yours sincerely,
Miriam Okafor"""
CODE = '''\
def restock(items, minimum, suppliers):
    """Order whatever has fallen below the minimum."""
    orders = {}
    for name, count in sorted(items.items()):
        if count >= minimum:
            continue
        offers = [s for s in suppliers if name in s.prices]
        if not offers:
            print(f"nobody sells {name}")
            continue
        best = min(offers, key=lambda s: s.prices[name])
        orders.setdefault(best.name, []).append((name, minimum - count))
    for supplier, lines in orders.items():
        print(f"{supplier}: {len(lines)} lines")
    return orders'''
NOTE = (
    "Anna has two cats and a dog. The cats sleep on the stairs, and the dog follows Anna to work."
)
AREA = "```python\ndef area(w, h):\n    size = w * h\n    return size\n```"
# Each task's turns. A small model keeps to an edit only after an example, and the answer's opening.
TASKS = {
    "Edit a letter": [
        f"Replace Anna with Ruth in this text.\n\n{NOTE}",
        NOTE.replace("Anna", "Ruth"),
        f"Replace Mr. Alvarez with Dr. Chen in this text.\n\n{LETTER}",
        "Dear Dr. Chen,\n\nThank you for your letter of",
    ],
    "Rename in code": [
        f"Rename `size` to `result`.\n\n{AREA}",
        AREA.replace("size", "result"),
        f"Rename `minimum` to `limit`.\n\n```python\n{CODE}\n```",
        '```python\ndef restock(items, limit, suppliers):\n    """Order',
    ],
    "Write a story": ["Write a long story about a lighthouse keeper.", "Once upon a time,"],
}


def run(engine, request):
    """The answers, the seconds, and the engine's counts."""
    before = engine.counts.copy()
    started = time.perf_counter()
    (answers,) = engine.sample([request], 0)
    return answers, time.perf_counter() - started, engine.counts - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--answers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=2, help="each side's best counts")
    parser.add_argument("--show", action="store_true", help="print the answers")
    options = parser.parse_args()
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    network = network_of(Learner(TrainerConfig(model=options.model, exact=True), frozen=True))
    plain, drafting = (Engine(network, Sampling(speculate=x), tokenizer) for x in (False, True))
    run(drafting, Request([5, 6, 7] * 8, [0, 1], 8, 0, 1))

    print("| Task | Answers | Steps without | With | `drafts_kept` | Tokens/s without | Ratio |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in options.tasks:
        *turns, opening = TASKS[name]
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": turn} for turn in turns]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text + opening, add_special_tokens=False)
        for count in options.answers:
            request = Request(prompt, range(count), options.tokens, options.temperature, 1.0)
            slow = fast = math.inf
            for _ in range(options.rounds):
                expected, seconds, without = run(plain, request)
                slow = min(slow, seconds)
                answers, seconds, counts = run(drafting, request)
                fast = min(fast, seconds)
                if answers != expected:
                    raise SystemExit("speculation changed a token or a log-probability")
            kept = f"{counts['kept'] / counts['drafted']:.2f}" if counts["drafted"] else "none"
            tokens = sum(len(answer.tokens) for answer in answers)
            print(
                f"| {name} | {count} | {without['steps']} | {counts['steps']} | {kept} "
                f"| {tokens / slow:.0f} | {slow / fast:.2f}× |",
                flush=True,
            )
            for answer in answers if options.show else ():
                print(repr(tokenizer.decode(answer.tokens)))


if __name__ == "__main__":
    main()
