"""sft, distill, SAPO, KL in the reward and the schedules, against `transformers` and autograd."""

import dataclasses
import math

import pytest
import torch
from megatron_fixtures import (
    VOCAB,
    add_tokenizer,
    layout_id,
    make_config,
    make_model,
    make_samples,
    on_ranks,
    results,
    slow,
)
from megatron_reference import Reference, mask_of, partition
from transformers import AutoModelForCausalLM, get_scheduler

import rl_megatron
from rl_megatron import Algorithm, InputError, Optimizer, Sample
from rl_megatron._commands.digests import digest_state
from rl_megatron._config.optimizer import rate
from rl_megatron._families.find import find_other_models, find_policy

BATCHES = [make_samples(0)[1:], make_samples(1)[1:]]


@pytest.fixture(scope="module")
def small(tiny):
    return tiny("llama", num_hidden_layers=2)


@pytest.fixture(scope="module")
def teacher(tiny):
    return str(tiny("qwen3", num_hidden_layers=2, hidden_size=32))


class Recipes(Reference):
    def __init__(self, config):
        super().__init__(config)
        self.teacher = AutoModelForCausalLM.from_pretrained(config.teacher_model or config.model)
        self.paid = config.algorithm.kl_coef * config.algorithm.kl_in_reward
        if self.paid:
            self.algorithm = self.algorithm.model_copy(update={"kl_coef": 0.0})

    def gaps(self, samples, other):
        return [self.score(self.policy, s)[0] - self.score(other, s)[0] for s in samples]

    def advantages(self, samples, values):
        if self.algorithm.name == "distill":
            return [-gap for gap in self.gaps(samples, self.teacher)], None
        if not self.paid:
            return super().advantages(samples, values)
        costs = [self.paid * gap for gap in self.gaps(samples, self.frozen)]
        if self.algorithm.advantage != "gae":
            poorer = list(samples)
            for members in partition(samples, range(len(samples)), "rollout").values():
                cost = sum(costs[i].sum().item() for i in members)
                for i in members:
                    poorer[i] = dataclasses.replace(samples[i], reward=samples[i].reward - cost)
            return super().advantages(poorer, values)
        # GAE is linear in the rewards, so each token's cost reaches back by powers of lambda.
        advantages, returns = super().advantages(samples, values)
        for index, cost in enumerate(costs):
            at = torch.arange(len(cost))
            owed = (self.algorithm.gae_lambda ** (at - at[:, None]).clamp(min=0)).triu() @ cost
            advantages[index], returns[index] = advantages[index] - owed, returns[index] - owed
        return advantages, returns

    def token_losses(self, sample, old, frozen, advantages):
        new, entropy = self.score(self.policy, sample)
        if self.algorithm.name == "sft":
            return -new, entropy
        if self.algorithm.loss == "sapo":
            tau = torch.where(advantages > 0, 0.5, 3.0)
            return -4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1)) * advantages, entropy
        return super().token_losses(sample, old, frozen, advantages)

    def optimize(self, name, model, loss):
        if name == "policy" and self.step < self.algorithm.critic_warmup:
            return 0.0
        return super().optimize(name, model, loss)


RECIPES = {
    "sft": {"name": "sft", "mini_batches": 2},
    "distill": {"name": "distill", "mini_batches": 2, "correction": "truncate"},
    "sapo": {"name": "sapo", "epochs": 2, "sapo_tau_positive": 0.5, "sapo_tau_negative": 3},
    "group pays kl": {"name": "rloo", "kl_coef": 0.3, "kl_in_reward": True},
    "token pays kl": {"name": "ppo", "kl_coef": 0.3, "kl_in_reward": True, "whiten": False},
    "critic first": {"name": "ppo", "critic_warmup": 1},
}


def train_each(_, configs):
    found = []
    for config in configs:
        trainer = rl_megatron.Trainer(config)
        metrics = [trainer.update(samples) for samples in BATCHES]
        found.append((metrics, {name: tensor.cpu() for name, tensor in trainer.weights()}))
    return found


def train_all(model, teacher, layout, names=RECIPES, **settings):
    configs = [
        make_config(model, layout, RECIPES[name], teacher_model=teacher, **settings)
        for name in names
    ]
    return configs, dict(zip(names, on_ranks(train_each, configs[0], configs)[0], strict=True))


@pytest.fixture(scope="module")
def trained(small, teacher):
    configs, found = train_all(small, teacher, {}, exact=True, exact_chunk=16)
    return dict(zip(RECIPES, configs, strict=True)), found


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_matches_its_formula(trained, name):
    config, (metrics, weights) = trained[0][name], trained[1][name]
    reference = Recipes(config)
    start = {key: tensor.clone() for key, tensor in reference.weights("policy").items()}
    for step, (samples, found) in enumerate(zip(BATCHES, metrics, strict=True)):
        if name == "distill":
            gap = torch.cat(reference.gaps(samples, reference.teacher)).mean().item()
            assert found["teacher_kl"] == pytest.approx(gap, abs=1e-5)
        expected = reference.update(samples)
        if step < config.algorithm.critic_warmup:
            del expected["loss"], expected["entropy"]
            assert (found["lr"], found["critic_lr"]) == (0, 3e-3)
        assert {key: found[key] for key in expected} == pytest.approx(expected, 1e-4, 2e-6)
    for key, tensor in reference.weights("policy").items():
        assert (weights[key] - tensor).norm() < 2e-3 * (tensor - start[key]).norm(), key


def test_a_warm_up_shows_the_samplers_gap_in_its_first_step(trained):
    (warming, _), _ = trained[1]["critic first"]
    (training, _), _ = trained[1]["token pays kl"]
    assert warming["sampler_gap"] == training["sampler_gap"] > 0


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, slow({"dp": 2, "distributed_optimizer": True}), slow({"cp": 2, "pp": 2})],
    ids=layout_id,
)
def test_the_recipes_and_their_digests_are_exact(trained, small, teacher, layout):
    names = ["sft", "distill", "group pays kl"] if "tp" in layout else RECIPES
    _, found = train_all(small, teacher, layout, names, exact=True, exact_chunk=16)
    for name, (metrics, weights) in found.items():
        expected, expected_weights = trained[1][name]
        assert list(map(results, metrics)) == list(map(results, expected))
        assert all(weights[key].equal(tensor) for key, tensor in expected_weights.items())
    digests = [row["weights_digest"] for metrics, _ in found.values() for row in metrics]
    assert len(set(digests)) == len(digests)
    assert found["sft"][0][0]["samples_digest"] != found["sft"][0][1]["samples_digest"]


@pytest.mark.parametrize("name", ["sft", "distill"])
def test_a_recipe_trains_an_adapter_as_peft_would(small, teacher, tmp_path, name):
    def run(config):
        trainer = rl_megatron.Trainer(config)
        trainer.update(BATCHES[0])
        trainer.save_adapter(tmp_path)
        return trainer.update(BATCHES[1])

    from peft import PeftModel

    lora = {"lora": {"rank": 2}, "teacher_model": teacher, "exact": True}
    config = make_config(small, {}, {"name": name}, {"lr": 0.02}, **lora)
    found, reference = on_ranks(run, config)[0], Recipes(config)
    model = PeftModel.from_pretrained(reference.policy, tmp_path, is_trainable=True)
    scores = torch.cat([reference.score(model, sample)[0] for sample in BATCHES[1]])
    taught = torch.cat([reference.score(reference.teacher, sample)[0] for sample in BATCHES[1]])
    (-scores * (1 if name == "sft" else (taught - scores).detach())).mean().backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm()
    assert found["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert found["tokens_saved"] > 0


def test_the_digest_sees_one_bit_and_two_that_would_cancel(small):
    def run(config):
        from rl_megatron._run.trainer import trained_networks
        from rl_megatron._run.weights_digest import weights_digest

        (network,) = trained_networks(rl_megatron.Trainer(config)).values()
        bits, digests = network.optimizer.shards[0].master.view(torch.int32), []
        for at, change in ((0, 0), (0, 1), (1, -1)):
            bits[at] += change
            digests.append(weights_digest([network]))
        return digests

    assert len(set(on_ranks(run, make_config(small, exact=True))[0])) == 3


def test_an_update_with_no_trained_token_leaves_no_trace(small):
    masked = [dataclasses.replace(s, loss_mask=[0] * s.response_length) for s in BATCHES[0]]

    def run(config):
        states = []
        for batches in (BATCHES, [BATCHES[0], masked, BATCHES[1]]):
            trainer = rl_megatron.Trainer(config)
            tokens = [trainer.update(samples)["trained_tokens"] for samples in batches]
            states.append(digest_state(trainer))
        return states, tokens

    optimizer = {"weight_decay": 0.1, "warmup_steps": 4}
    config = make_config(small, {}, {"name": "ppo", "mini_batches": 2}, optimizer, exact=True)
    (alone, around), tokens = on_ranks(run, config)[0]
    assert alone == around
    assert tokens == [count := sum(int(mask_of(s).sum()) for s in BATCHES[0]), 0, count]


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_a_decay_is_that_of_transformers(decay):
    adam = torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))], lr=1)
    (theirs,) = get_scheduler(decay, adam, num_warmup_steps=3, num_training_steps=13).lr_lambdas
    settings = Optimizer(decay=decay, warmup_steps=3, decay_steps=10)
    # They spend their first step at a rate of 0, where our warm-up has already begun.
    expected = [1 / 3, 2 / 3, 1, *map(theirs, range(3, 14)), 0]
    assert [rate(settings, step) for step in range(1, 16)] == pytest.approx(expected)
    floor = settings.model_copy(update={"min_lr_ratio": 0.1})
    assert [rate(floor, step) for step in (4, 9, 14, 99)] == pytest.approx([1, 0.55, 0.1, 0.1])


def test_the_weights_move_by_the_logged_rate_across_a_checkpoint(small, tmp_path):
    def run(config):
        steps, trainer = [], rl_megatron.Trainer(config)
        for step in range(4):
            if step == 2:
                trainer.save_checkpoint(tmp_path / "checkpoint")
                trainer = rl_megatron.Trainer(config)
                trainer.load_checkpoint(tmp_path / "checkpoint")
            before = dict(trainer.weights())["model.norm.weight"].clone()
            logged = trainer.update(BATCHES[0])["lr"]
            moved = (dict(trainer.weights())["model.norm.weight"] - before).abs().max().item()
            steps += [logged, moved]
        return steps

    # With no momentum, Adam moves a weight by the learning rate itself.
    optimizer = {"lr": 0.01, "betas": (0, 0), "eps": 1e-12, "decay": "cosine", "decay_steps": 3}
    rates = [0.01 * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(4) for _ in "ab"]
    found = on_ranks(run, make_config(small, {}, {"name": "sft"}, optimizer))[0]
    assert found == pytest.approx(rates, abs=1e-6)


def test_sft_scores_saved_rollouts_over_the_whole_vocabulary(small):
    plain = Sample.unscored([5, 6, 7], 2)
    kept = {"rollout_top_p_token_ids": [6, 7], "rollout_top_p_token_offsets": [0, 1, 2]}

    def run(config):
        batches = [plain], [dataclasses.replace(plain, **kept)]
        return [rl_megatron.Trainer(config).update(samples)["loss"] for samples in batches]

    whole, narrowed = on_ranks(run, make_config(small, {}, {"name": "sft"}))[0]
    assert whole == narrowed > 1


def test_a_teacher_must_share_the_vocabulary_but_not_its_padding(tmp_path):
    def model(name, rows, words=None):
        folder = make_model(tmp_path / name, "llama", vocab_size=rows, num_hidden_layers=1)
        if words:
            add_tokenizer(folder, words)
        return str(folder)

    def find(teacher):
        config = make_config(policy, {}, {"name": "distill"}, teacher_model=teacher)
        return find_other_models(config, find_policy(config))["teacher"]

    policy = model("policy", 16, 12)
    assert find(model("padded", 14, 12)).vocab_size == 14
    with pytest.raises(InputError, match="has 14 token ids and the policy has 16"):
        find(model("bare", 14))
    with pytest.raises(InputError, match="id 11 is 'w11' for the policy, and missing"):
        find(model("fewer", 16, 11))
    path = tmp_path / "padded/tokenizer.json"
    path.write_text(path.read_text().replace('"w7"', '"x7"'))
    with pytest.raises(InputError, match="id 7 is 'w7' for the policy, and 'x7' for the teacher"):
        find(str(path.parent))


def test_a_sample_past_the_teachers_context_is_refused(small, tiny):
    def run(config):
        with pytest.raises(InputError, match=r"teacher_model cannot score samples\[0\].* 32"):
            rl_megatron.Trainer(config).update([Sample.unscored([VOCAB - 1] * 33, 2)])

    short = str(tiny("qwen3", num_hidden_layers=1, max_position_embeddings=32))
    on_ranks(run, make_config(small, {}, {"name": "distill"}, teacher_model=short))


def test_kl_in_the_reward_is_estimated_without_bias_unless_told_otherwise():
    assert Algorithm(kl_in_reward=True).kl_estimator == "k1"
    assert Algorithm(kl_in_reward=True, kl_estimator="k2").kl_estimator == "k2"
