"""Updates of dpo, kto and reward_model: against TRL's trainers, and across layouts."""

import random

import pytest
import torch
import transformers
from megatron_fixtures import (
    VOCAB,
    add_tokenizer,
    layout_id,
    make_config,
    make_model,
    on_ranks,
    results,
    slow,
)

from rl_megatron import InputError, Learner, Sample, Trainer
from rl_megatron._learner.learner import network_of
from rl_megatron._store.state import whole_state

PAD = 2
ALGORITHMS = {
    "sigmoid": {"name": "dpo"},
    "ipo": {"name": "dpo", "variant": "ipo", "beta": 0.5},
    "simpo": {"name": "dpo", "variant": "simpo", "beta": 2.0},
    "kto": {"name": "kto", "undesirable_weight": 1.5},
    "reward_model": {"name": "reward_model"},
}


def make_pairs():
    """Ragged ones, of which one is over a micro-batch's limit and some end in padding's id."""
    rng = random.Random(0)

    def draw(count):
        return [rng.randrange(3, VOCAB) for _ in range(count)]

    sizes = [(9, 5, 12), (1, 1, 3), (40, 60, 45), (17, 8, 2)]
    return [(draw(a), draw(b), [*draw(c), PAD]) for a, b, c in sizes]


def as_samples(pairs):
    return [
        Sample(prompt + answer, len(answer), float(answer is chosen), group)
        for group, (prompt, chosen, rejected) in enumerate(pairs)
        for answer in (chosen, rejected)
    ]


def save_classifier(model, folder, **options):
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(model, **{"num_labels": 1} | options)
    classifier.score.weight.data.normal_(0, 0.2)
    classifier.save_pretrained(folder)
    add_tokenizer(folder, VOCAB)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A policy, a reference that it has moved away from, and a classifier."""
    root = tmp_path_factory.mktemp("preferences")
    policy = make_model(root / "policy", "qwen2")
    reference = transformers.AutoModelForCausalLM.from_pretrained(policy)
    generator = torch.Generator().manual_seed(1)
    for param in reference.parameters():
        param.data += 0.02 * torch.randn(param.shape, generator=generator)
    reference.save_pretrained(root / "reference")
    for name in ("policy", "reference"):
        add_tokenizer(root / name, VOCAB)
    save_classifier(policy, root / "classifier")
    return root


def config_of(models, name, **settings):
    algorithm = ALGORITHMS[name] | settings.pop("algorithm", {})
    model = models / ("classifier" if name == "reward_model" else "policy")
    return make_config(model, algorithm=algorithm, reference_model=models / "reference", **settings)


def trl_trainer(models, name, folder):
    """It is given ids, so that both sides train on the same tokens."""
    import datasets
    import trl
    from trl.experimental import cpo

    pairs = make_pairs()
    rows = [{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in pairs]
    options = {key: value for key, value in ALGORITHMS[name].items() if key != "name"}
    more = {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(models / "reference")}
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "policy")
    if name == "reward_model":
        kind, config, more = trl.RewardTrainer, trl.RewardConfig, {}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            models / "classifier"
        )
        rows = [{"chosen_ids": p + c, "rejected_ids": p + r} for p, c, r in pairs]
    elif name == "kto":
        kind, config = trl.KTOTrainer, trl.KTOConfig
        each = [(p, answer, answer is c) for p, c, r in pairs for answer in (c, r)]
        rows = [
            {"prompt_ids": p, "completion_ids": x, "label": y, "KL_completion_ids": each[at - 1][1]}
            for at, (p, x, y) in enumerate(each)
        ]
    elif name == "simpo":
        kind, config, more = cpo.CPOTrainer, cpo.CPOConfig, {}
        options = {"loss_type": "simpo", "beta": options["beta"], "cpo_alpha": 0.0}
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig
        options["loss_type"] = options.pop("variant", "sigmoid")

    class Tokenized(kind):
        def _prepare_dataset(self, dataset, *_args, **_kwargs):
            return dataset

        def tokenize_row(self, row, *_):  # CPO's
            found = {}
            for side in ("chosen", "rejected"):
                ids = row["prompt_ids"] + row[f"{side}_ids"]
                found[f"{side}_input_ids"] = ids
                found[f"{side}_attention_mask"] = [1] * len(ids)
                found[f"{side}_labels"] = [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
            return found

    if name == "simpo":
        rows = [row | {"prompt": "w3", "chosen": "w4", "rejected": "w5"} for row in rows]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(models / "policy")
    tokenizer.pad_token = "</s>"
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    return Tokenized(
        model,
        args=config(output_dir=str(folder), **plain, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **more,
    )


def test_losses_and_gradients_are_trls(models, tmp_path):
    pytest.importorskip("trl")

    def run(_):
        found = {}
        for name in ALGORITHMS:
            # With these, Adam's first moment after one step is the gradient.
            optimizer = {"betas": (0.0, 0.999), "max_grad_norm": 0.0}
            trainer = Trainer(config_of(models, name, optimizer=optimizer))
            metrics = trainer.update(as_samples(make_pairs()))
            found[name] = metrics, dict(whole_state(network_of(trainer.policy), "exp_avg"))
        return found

    (found,) = on_ranks(run, config_of(models, "sigmoid"))
    for name, (metrics, gradients) in found.items():
        trainer = trl_trainer(models, name, tmp_path)
        rows = [
            {k: v for k, v in row.items() if type(v) is not str} for row in trainer.train_dataset
        ]
        if name == "simpo":
            rows = [
                {k: v for k, v in row.items() if k.count("_") > 1 or "labels" in k} for row in rows
            ]
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
        loss.backward()
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5), name
        expected = {key: param.grad for key, param in trainer.model.named_parameters()}
        assert gradients.keys() == expected.keys()
        assert max(x.abs().max() for x in expected.values()) > 0.01
        torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0, msg=lambda x: name + x)  # noqa: B023
        if name == "sigmoid":
            logged = {key: values[0] for key, values in trainer._metrics["train"].items()}
            assert metrics["accuracy"] == logged["rewards/accuracies"]
            assert metrics["margin"] == pytest.approx(logged["rewards/margins"], abs=1e-5)
            assert metrics["chosen_log_prob"] == pytest.approx(logged["logps/chosen"])
            assert metrics["rejected_log_prob"] == pytest.approx(logged["logps/rejected"])
            assert metrics["tokens_saved"] == pytest.approx((9 + 40 + 17) / 274)  # the prompts


def exact_updates(config, models):
    found = []
    for name, lora in ("ipo", {}), ("kto", {"rank": 2}), ("reward_model", {"rank": 2}):
        settings = {"exact": True, "exact_chunk": 16, "layout": config.layout, "lora": lora}
        trainer = Trainer(config_of(models, name, algorithm={"mini_batches": 2}, **settings))
        samples = as_samples(make_pairs())
        found.append(results(trainer.update(samples)) | trainer.algorithm.evaluate(samples))
    return found


@pytest.fixture(scope="module")
def on_one_rank(models):
    return on_ranks(exact_updates, config_of(models, "ipo"), models)[0]


@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 2, "max_tokens": 16},
        slow({"tp": 2, "pp": 2}),
        slow({"dp": 3, "distributed_optimizer": True}),
        slow({"pp": 2, "vpp": 2, "recompute": True}),
    ],
    ids=layout_id,
)
def test_exact_updates_are_the_same_at_every_layout(models, on_one_rank, layout):
    assert all(metrics["grad_norm"] > 0 for metrics in on_one_rank)
    for found in on_ranks(exact_updates, config_of(models, "ipo", layout=layout), models):
        assert found == on_one_rank


def test_the_reference_scores_a_row_once_and_bad_batches_are_refused(models):
    def run(config):
        trainer = Trainer(config)
        network = network_of(trainer.reference)
        score = network.score
        scored = []

        def counting(micro_batches, finish):
            scored.append(sum(len(batch.indices) for batch in micro_batches))
            score(micro_batches, finish)

        network.score = counting
        samples = as_samples(make_pairs())
        for batch in (samples[:4], samples[2:], samples):
            trainer.update(batch)
        assert scored == [4, 4]
        with pytest.raises(InputError, match=r"must be pairs.*there are 3"):
            trainer.update(samples[:3])
        with pytest.raises(InputError, match=r"samples\[1\].*or a higher reward"):
            trainer.update(samples[1::-1])
        with pytest.raises(InputError, match="must be one number"):
            trainer.policy.forward_backward_groups(samples, [[0, 1]], lambda scores, _: scores)
        with pytest.raises(InputError, match="none twice"):
            trainer.policy.forward_backward_groups(samples, [[0, 1], [1]], lambda x, _: x.sum())

    on_ranks(run, config_of(models, "sigmoid", algorithm={"epochs": 2}))


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["whole", "lora"])
def test_transformers_gives_a_saved_reward_model_and_critic_the_same_scores(models, tmp_path, lora):
    samples = as_samples(make_pairs())
    scorer_folder, adapter = tmp_path / "scorer", tmp_path / "adapter"

    def run(config):
        trainer = Trainer(config)
        for _ in range(3):
            trainer.update(samples)
        trainer.save_model(scorer_folder)
        scores = trainer.policy.sample_scores(samples)
        if lora:
            trainer.save_adapter(adapter)
            again = make_config(config.model, lora={"adapter": adapter})
            torch.testing.assert_close(Learner(again, scorer=True).sample_scores(samples), scores)

        ppo = make_config(config.model, algorithm={"name": "ppo"}, lora=lora)
        trainer = Trainer(ppo.model_copy(update={"critic_model": str(scorer_folder)}))
        first = trainer.critic.forward(samples)
        trainer.update(samples)
        trainer.critic.save_model(tmp_path / "critic")
        values = trainer.critic.forward(samples)
        again = Learner(make_config(tmp_path / "critic"), critic=True)
        torch.testing.assert_close(again.forward(samples), values)
        return scores, first, values

    config = make_config(models / "policy", algorithm={"name": "reward_model"}, lora=lora)
    ((scores, first, values),) = on_ranks(run, config)
    assert (scores[0::2] - scores[1::2]).min() > 0.01
    assert (values - first).abs().max() > 0.01

    sequence = transformers.AutoModelForSequenceClassification
    classifiers = [sequence.from_pretrained(scorer_folder)]
    if lora:
        base = sequence.from_pretrained(models / "policy", num_labels=1)
        classifiers.append(pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter))
    rows = [torch.tensor(sample.tokens) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    for classifier in classifiers:
        torch.testing.assert_close(classifier(ids).logits[:, 0], scores.float(), atol=1e-5, rtol=0)

    def before_each_token(outputs):
        ends = [(len(x.tokens) - x.response_length - 1, len(x.tokens) - 1) for x in samples]
        return torch.cat([row[a:b, 0] for row, (a, b) in zip(outputs, ends, strict=True)])

    scorer = classifiers[0]
    started = scorer.score(scorer.model(ids).last_hidden_state)
    torch.testing.assert_close(before_each_token(started), first, atol=1e-5, rtol=0)
    critic = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")
    torch.testing.assert_close(before_each_token(critic(ids).logits), values, atol=1e-5, rtol=0)


def test_a_model_with_the_wrong_head_is_refused(models, tmp_path):
    from rl_megatron._families.find import find_policy

    with pytest.raises(InputError, match=r"is a sequence classifier .* must be a language model"):
        find_policy(make_config(models / "classifier"))
    save_classifier(models / "policy", tmp_path, num_labels=3)
    with pytest.raises(InputError, match="has 3 labels"):
        find_policy(make_config(tmp_path, algorithm={"name": "reward_model"}))
