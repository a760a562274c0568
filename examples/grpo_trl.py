"""TRL's `GRPOTrainer` with rl-ppo-fused's head, for text models. Written against TRL 1.20.

torchrun --nproc-per-node 2 examples/grpo_trl.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rl_ppo_fused as ppo


def is_set(value):
    return value is not None and value is not False


class FusedHeadTrainer(GRPOTrainer):
    """The policy, the old policy and the reference are all scored through this one method."""

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, batch_size=None,
        compute_entropy=False, **others,
    ):  # fmt: skip
        if given := [name for name, value in others.items() if is_set(value)]:
            raise ValueError(f"this example does not handle {', '.join(given)}")
        is_answer = attention_mask.bool().clone()
        is_answer[:, :-logits_to_keep] = False
        pieces = (x.split(batch_size or len(x)) for x in (input_ids, attention_mask, is_answer))
        options = {"temperature": self.temperature, "entropy": compute_entropy}
        with self.accelerator.autocast():
            scores = [
                ppo.model_log_probs(model, ids, attention_mask=seen, mask=mask, **options)
                for ids, seen, mask in zip(*pieces, strict=True)
            ]
        log_probs = torch.cat([x.log_probs for x in scores])[:, -logits_to_keep:]
        if not compute_entropy:
            return log_probs, None, None
        return log_probs, torch.cat([x.entropy for x in scores])[:, -logits_to_keep:], None


ROWS = [
    {"prompt": " ".join(map(str, range(n - 2 - n % 3, n))), "following": str(n)}
    for n in range(5, 21)
]


def counts_on(completions, following, **_):
    """The answer must begin with the next number."""
    return [float(text.split()[:1] == [n]) for text, n in zip(completions, following, strict=True)]


def train(model, folder, trainer_class=FusedHeadTrainer, reward=counts_on, **settings):
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 16,
        "logging_steps": 1,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
        "report_to": "none",
    }
    prompts = Dataset.from_list(ROWS)
    config = GRPOConfig(folder, **defaults | settings)
    trainer = trainer_class(model, reward_funcs=reward, args=config, train_dataset=prompts)
    trainer.train()
    return trainer


if __name__ == "__main__":
    train(*sys.argv[1:])
