"""Vision-language models against `transformers`, at every layout, and in the engine."""

import dataclasses
import functools
import pickle
import random

import pytest
import torch
import transformers
from megatron_fixtures import layout_id, make_config, on_ranks, slow
from megatron_vision import (
    CONFIGS,
    IDS,
    make_vision_model,
    mixed_batch,
    picture,
    png,
    their_inputs,
    their_scores,
)
from safetensors.torch import load_file

from rl_envs import Chat, Image, Prompt
from rl_megatron import InputError, Learner, Request, Sample, Trainer
from rl_megatron._commands.digests import digest_state
from rl_megatron._families.find import find_policy
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._learner.learner import network_of
from rl_megatron._model.arithmetic import main_grad
from rl_megatron._model.gather import whole_tensors

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: make_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def batches(models):
    return functools.cache(lambda name: mixed_batch(models(name)))


def chat_of(folder, **settings):
    spec = find_policy(make_config(folder, **settings))
    tokenizer = load_tokenizer(spec)
    return Chat(tokenizer, max_length=8192, images=spec.processor.image_format(tokenizer))


def scores_and_gradients(config, samples):
    learner = Learner(config)
    scores = learner.forward_backward(samples, lambda x: x.scores).scores
    learner.optimizer_step(lr=0)
    network = network_of(learner)
    grads = whole_tensors(
        network.weights, network.ranks, torch.float32, lambda x: main_grad(x.param)
    )
    return scores, dict(grads)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, {}) for family in CONFIGS),
        ("qwen3_vl", {"cp": 2, "pp": 2, "recompute": True}),
        slow("idefics3", {"dp": 2, "tp": 2}),
    ],
    ids=layout_id,
)
def test_scores_and_gradients_are_those_of_transformers(models, batches, family, layout):
    batch = batches(family)
    whole = layout | {"distributed_optimizer": False}  # so each rank has all of the gradient
    config = make_config(
        models(family), whole, (), {"max_grad_norm": 0}, images={"train_tower": True}
    )
    scores, grads = on_ranks(scores_and_gradients, config, [sample for sample, _ in batch])[0]

    model = transformers.AutoModelForImageTextToText.from_pretrained(models(family))
    expected = torch.cat([their_scores(model, x, sample.response_length) for sample, x in batch])
    expected.sum().backward()
    torch.testing.assert_close(scores, expected.detach(), atol=1e-4, rtol=0)
    assert (scores[:5] - scores[10:15]).abs().max() > 1e-2  # only a picture differs
    theirs = {name: param.grad for name, param in model.named_parameters()}
    floor = 1e-3 * max(grad.norm() for grad in theirs.values())
    # Experts and stacked parts have other names, and their own tests.
    names = [name for name in theirs if name in grads]
    assert {name for name in theirs if "vis" in name or "embed" in name} <= set(names)
    for name in names:
        assert (grads[name] - theirs[name]).norm() < 2e-3 * max(theirs[name].norm(), floor), name


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_prompt_has_the_ids_of_the_models_own_processor_at_any_size(models, family):
    processor = transformers.AutoProcessor.from_pretrained(models(family))
    chat = pickle.loads(pickle.dumps(chat_of(models(family))))  # as it is sent to the ranks
    rng = random.Random(0)
    for _ in range(40):
        first, second = (picture(0, rng.randint(2, 99), rng.randint(2, 99)) for _ in "12")
        message = {
            "role": "user",
            "content": "a<image><image>b",
            "images": [Image(first), Image(second)],
        }
        expected = their_inputs(processor, ["a", first, second, "b"])["input_ids"][0].tolist()
        assert chat.encode(Prompt([message])) == expected


def sample_and_update(config, samples):
    trainer = Trainer(config)
    requests = [
        Request(x.tokens[: -x.response_length], [1, 2], 6, 1.0, 1.0, images=x.images)
        for x in samples[1:]
    ]
    drawn = [
        Sample(
            [*request.prompt, *answer.tokens],
            len(answer.tokens),
            float(at),
            group,
            rollout_log_probs=answer.log_probs,
            images=request.images,
        )
        for group, (request, answers) in enumerate(
            zip(requests, trainer.sample(requests), strict=True)
        )
        for at, answer in enumerate(answers)
    ]
    metrics = trainer.update(drawn)
    return {
        "gap": metrics["sampler_gap"],
        "norm": metrics["grad_norm"],
        "digests": digest_state(trainer),
        "answers": [list(sample.rollout_log_probs) for sample in drawn],
        "encoded": network_of(trainer.policy).vision.encoded,
    }


@pytest.fixture(scope="module")
def exact_run(models, batches):
    @functools.cache
    def run(family, **layout):
        settings = {"exact": True, "exact_chunk": 4, "algorithm": {"kl_coef": 0.1}}
        config = make_config(models(family), {"max_tokens": 23} | layout, **settings)
        return on_ranks(sample_and_update, config, [sample for sample, _ in batches(family)])

    return run


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", {"tp": 2, "pp": 2}),
        ("idefics3", {"cp": 2}),
        slow("qwen3_vl", {"dp": 2, "cp": 2}),
        slow("qwen3_vl", {"pp": 2, "vpp": 2, "recompute": True}),
        slow("qwen3_5", {"tp": 2, "cp": 2}),
        slow("qwen3_5_moe", {"dp": 2, "ep": 2}),
    ],
    ids=layout_id,
)
def test_exact_mode_has_one_result_at_every_layout(exact_run, family, layout):
    """Chunks of 4 tokens and steps of 23 make CP and the engine cut through the images."""
    (alone,) = exact_run(family)
    assert (alone["gap"], alone["encoded"]) == (0, 4)  # for sampling, the policy and the reference
    assert alone["norm"] > 0
    for found in exact_run(family, **layout):
        assert found | {"encoded": 4} == alone


def test_ranks_of_one_copy_of_the_model_share_out_the_images(exact_run):
    assert [x["encoded"] for x in exact_run("qwen3_vl", tp=2, pp=2)] == [2, 2, 0, 0]


def with_threads(config, count):
    torch.set_num_threads(count)
    image = Image(png(0, 300, 200))
    return network_of(Learner(config)).vision.features({image.digest: image}, [image.digest])


def test_exact_features_do_not_follow_the_number_of_threads(models):
    size = {"max_pixels": 300 * 200}
    config = make_config(models("qwen3_vl"), exact=True, images={"processor": size})
    (one,), (three,) = (on_ranks(with_threads, config, count)[0].values() for count in (1, 3))
    assert one.shape[1] > 800
    assert torch.equal(one, three)


def misuse(config, sample):
    trainer = Trainer(config)
    prompt = sample.tokens[: -sample.response_length]
    wrong = [None, sample.images[:1], [b"no picture", sample.images[1]], "one.png"]
    causes = ["0 images need", "1 images need", "is damaged", "must be a list"]
    for images, cause in zip(wrong, causes, strict=True):
        with pytest.raises(InputError, match=rf"samples\[1\]: .*{cause}"):
            trainer.policy.forward([sample, dataclasses.replace(sample, images=images)])
        with pytest.raises(InputError, match=cause):
            trainer.sample([Request(prompt, [0], 1, 1.0, 1.0, images=images)])
    # At this heat each of the 80 or so ids has about one draw in 80.
    (answers,) = trainer.sample([Request(prompt, range(200), 8, 1e3, 1.0, images=sample.images)])
    return sorted({int(token) for answer in answers for token in answer.tokens})


def test_placeholders_must_fit_the_images_and_are_never_drawn(models, batches):
    (drawn,) = on_ranks(misuse, make_config(models("qwen3_vl")), batches("qwen3_vl")[0][0])
    assert set(IDS.values()) - set(drawn) == {IDS["<|image_pad|>"], IDS["<|video_pad|>"]}


def learn_and_save(config, samples, folder):
    learner = Learner(config)
    learner.forward_backward(samples, lambda x: -x.scores)
    learner.optimizer_step()
    learner.save_model(folder)
    return learner.forward(samples)


@pytest.mark.parametrize("train_tower", [False, True])
def test_an_export_has_the_tower_which_learns_only_if_asked(models, batches, tmp_path, train_tower):
    folder, batch = models("idefics3"), batches("idefics3")
    config = make_config(folder, images={"train_tower": train_tower, "processor": {"resample": 3}})
    (scores,) = on_ranks(learn_and_save, config, [sample for sample, _ in batch], tmp_path)
    before, after = (load_file(x / "model.safetensors") for x in (folder, tmp_path))
    for name in (
        "model.vision_model.post_layernorm.weight",
        "model.connector.modality_projection.proj.weight",
    ):
        assert torch.equal(before[name], after[name]) != train_tower
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    batch = mixed_batch(tmp_path)  # by the saved processor, which must resize as the run did
    expected = torch.cat([their_scores(model, x, sample.response_length) for sample, x in batch])
    torch.testing.assert_close(scores, expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"do_image_spliting": False}, "did you mean 'do_image_splitting'"),
        ({"max_image_size": {"longest_edge": 8}}, "image_seq_len must be 1"),
    ],
)
def test_settings_of_the_processor_are_checked(models, settings, cause):
    prompt = Prompt([{"role": "user", "content": "<image>", "images": [Image(png(0))]}])
    with pytest.raises(InputError, match=cause):
        chat_of(models("idefics3"), images={"processor": settings}).encode(prompt)


@pytest.mark.parametrize("other", [{"exact": True}, {"lora": {"rank": 2}}])
def test_a_trained_tower_is_refused_where_it_cannot_work(other):
    with pytest.raises(ValueError, match="train_tower cannot"):
        make_config("any", images={"train_tower": True}, **other)


def forward(config, samples):
    return Learner(config).forward(samples)


@pytest.mark.slow
def test_the_real_smolvlm_scores_as_in_transformers():
    size = {"size": {"longest_edge": 1024}}  # three tiles of the wide picture, where 2048 has nine
    processor = transformers.AutoProcessor.from_pretrained(REAL, **size)
    wide = picture(0, 12, 5).resize((700, 300))
    inputs = their_inputs(processor, [wide, "What is this?"], " A blur of many colours.")
    tokens = inputs["input_ids"][0].tolist()
    message = {"role": "user", "content": "<image>What is this?", "images": [Image(wide)]}
    prompt = chat_of(REAL, images={"processor": size}).encode(Prompt([message]))
    assert prompt == tokens[: len(prompt)]
    sample = Sample.unscored(tokens, len(tokens) - len(prompt), None, [wide])
    (scores,) = on_ranks(forward, make_config(REAL, images={"processor": size}), [sample])
    model = transformers.AutoModelForImageTextToText.from_pretrained(REAL, dtype=torch.float32)
    with torch.no_grad():
        expected = their_scores(model, inputs, sample.response_length)
    print(f"largest difference: {(scores - expected).abs().max():.2g}")
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
