"""Samples in arrays: routing in each of its forms, and large fields that stay on one rank."""

import base64
import dataclasses
import io
import json
import random

import megatron_families  # noqa: F401 (adds the mixtures)
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron_fixtures import (
    VOCAB,
    command,
    make_config,
    make_model,
    make_samples,
    model_bytes,
    on_ranks,
)

import rl_cp
import rl_megatron
from rl_megatron import Algorithm, InputError, Sample, read_rollouts
from rl_megatron._algorithm import rollouts
from rl_megatron._batch.token_batch import TokenBatch, prepared
from rl_megatron._data.checks import check_samples, numbered
from rl_megatron._families.find import find_model

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 4}
ROUTED = [[[0, 1], [4, 2]], [[3, 0], [1, 2]]]
ROW = {"tokens": [5, 6, 7], "response_length": 1, "reward": 1.0, "group_index": 0}


@pytest.fixture(scope="module")
def dense(tiny):
    return find_model(str(tiny("llama")), "--model", make_config(tiny("llama")))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = make_model(
        tmp_path_factory.mktemp("experts"), "qwen3_moe", **EXPERTS, mlp_only_layers=[0, 2]
    )
    return find_model(str(folder), "--model", make_config(folder))


def npy(values, **options):
    np.save(file := io.BytesIO(), values, **options)
    return base64.b64encode(file.getvalue()).decode()


def int32(values):
    return base64.b64encode(np.array(values, "<i4").tobytes()).decode()


def routing_of(samples, spec):
    ((_, sample),) = prepared(numbered(samples), spec)
    return sample.rollout_routed_experts.tolist()


WITH_DENSE_LAYERS = np.insert(ROUTED, [0, 1], 0, axis=1)
FORMS = {
    "lists": ROUTED,
    "floats": np.array(ROUTED, float).tolist(),
    "int32": int32(ROUTED),
    "wrapped lines": int32(ROUTED)[:20] + "\r\n" + int32(ROUTED)[20:],
    "npy": npy(np.array(ROUTED, np.uint8)),
    "npy in Fortran's order": npy(np.asfortranarray(ROUTED)),
    "all layers": WITH_DENSE_LAYERS.tolist(),
    "int32 of all layers": int32(WITH_DENSE_LAYERS),
    "array": np.array(ROUTED, ">i4"),
    "tensor": torch.tensor(ROUTED),
}


@pytest.mark.parametrize("form", FORMS)
def test_routing_reads_the_same_in_every_form(spec, tmp_path, form):
    row, limits = ROW | {"rollout_routed_experts": FORMS[form]}, {"vocab_size": 9, "max_length": 9}
    assert routing_of([Sample(**row)], spec) == ROUTED
    torch.save({"samples": [row]}, tmp_path / "dump.pt")
    assert routing_of(read_rollouts(tmp_path / "dump.pt", **limits), spec) == ROUTED
    (tmp_path / "r.jsonl").write_text(json.dumps(row, default=lambda array: array.tolist()))
    assert routing_of(read_rollouts(tmp_path / "r.jsonl", **limits), spec) == ROUTED


@pytest.mark.parametrize(
    ("routed", "cause"),
    [
        (ROUTED[:1], r"shape \[1, 2, 2\], and needs \[2, 2, 2\]"),
        (int32(ROUTED * 3), r"shape \[2, 6, 2\]"),
        ([ROUTED[0], [[3, 0], [1, 5]]], r"\[1\]\[1\]\[1\] is 5, outside .* \(0 to 4\)"),
        ([ROUTED[0], [[-1, 0], [1, 2]]], r"\[1\]\[0\]\[0\] is -1"),
        ([ROUTED[0], [[3, 0], [1, 258]]], "is 258"),
        ([ROUTED[0], [[3, 3], [1, 2]]], r"\[1\]\[0\] is \[3, 3\], which names an expert twice"),
        ([ROUTED[0], [[3], [1, 2]]], "lists of equal lengths"),
        ([ROUTED[0], [[3, 0.5], [1, 2]]], "must hold integers"),
        ("no, not base64", "or base64"),
        (npy(np.array(ROUTED, object), allow_pickle=True), "allow_pickle=False"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_routing_is_refused(spec, routed, cause):
    with pytest.raises(InputError, match=rf"^samples\[0\]: rollout_routed_experts.*{cause}"):
        routing_of([Sample(**ROW, rollout_routed_experts=routed)], spec)


def test_damaged_routing_is_read_or_refused(spec):
    rng, whole, refused = random.Random(0), base64.b64decode(FORMS["npy"]), 0
    for _ in range(400):
        at = rng.randrange(len(whole))
        data = whole[:at] + rng.choice([b"", b"9", b"(", b"\0", b"'", b"9" * 30]) + whole[at + 1 :]
        try:
            found = routing_of([Sample(**ROW, rollout_routed_experts=base64.b64encode(data))], spec)
            assert np.shape(found) == (2, 2, 2)
        except InputError:
            refused += 1
    assert refused > 200


def test_routing_for_a_dense_model_is_refused(dense):
    with pytest.raises(InputError, match="the model has no experts"):
        routing_of([Sample(**ROW, rollout_routed_experts=ROUTED)], dense)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": [5, 9, 7]}, r"tokens\[1\] is 9"),
        ({"tokens": [5, 6.5, 7]}, r"tokens\[0\] must be an integer"),
        ({"tokens": [True, True, False]}, r"tokens\[0\] must be an integer"),
        ({"loss_mask": [2]}, r"loss_mask\[0\] must be 0 or 1, not 2"),
        ({"rollout_log_probs": [np.nan]}, r"rollout_log_probs\[0\] must be a finite"),
        ({"rollout_log_probs": [-1e39]}, r"rollout_log_probs\[0\] must be a finite"),
        ({"rollout_top_p_token_ids": [7], "rollout_top_p_token_offsets": [1, 1]}, "from 0 to 1"),
        ({"tokens": [5, 6, 8]}, "8 cannot have been drawn"),
    ],
)
def test_a_fault_in_an_array_is_named(change, cause):
    arrays = {name: np.array(values) for name, values in change.items()}
    with pytest.raises(InputError, match=cause):
        check_samples([Sample(**ROW | arrays, rollout_vocab_size=8)], vocab_size=9, max_length=9)


def test_a_masked_token_needs_no_log_probability_in_python_either(tiny):
    def update(config):
        def with_masked(value):
            samples = [
                Sample([5, 6, 7, 8 + at], 3, float(at), 0, [1, 0, 1], None, [-7.0, value, -6.0])
                for at in range(2)
            ]
            metrics = rl_megatron.Trainer(config).update(samples)
            return [metrics[name] for name in ("loss", "grad_norm", "sampler_gap")]

        return with_masked(None), with_masked(0.0)

    config = make_config(tiny("llama", num_hidden_layers=1), algorithm={"correction": "truncate"})
    ((null, zero),) = on_ranks(update, config)
    assert null == zero
    with pytest.raises(
        InputError, match=r"rollout_log_probs\[0\] must be a finite number, not null"
    ):
        check_samples([Sample(**ROW, rollout_log_probs=[None])], vocab_size=9, max_length=9)


def with_large_fields():
    """Samples that share a prompt share its routing too, except for the last of its group."""
    rng, samples = np.random.default_rng(0), []
    for at, sample in enumerate(make_samples()):
        count, tokens = sample.response_length, np.array(sample.tokens)
        first = (tokens[:-1, None] + [0, 1] + (at == 6)) % 5
        kept = np.stack([tokens[len(tokens) - count :], rng.integers(0, VOCAB, count)], 1)
        large = {
            "rollout_routed_experts": np.stack([first, (first + 2) % 5], 2),
            "rollout_top_p_token_ids": kept.flatten(),
            "rollout_top_p_token_offsets": np.arange(0, 2 * count + 1, 2),
        }
        samples.append(dataclasses.replace(sample, **large))
    return samples


def hand_round(config, spec, folder):
    from rl_megatron._batch.plan import plan_batch
    from rl_megatron._batch.token_batch import accept
    from rl_megatron._data.arrays import in_arrays
    from rl_megatron._data.rank_local import kept_on_rank, local_values
    from rl_megatron._dist.large_values import from_all_large
    from rl_megatron._dist.ranks import join
    from rl_megatron._store.ahead import StepData, episode_files, read_episodes
    from rl_megatron._store.rollout_files import save_rollouts

    ranks, rank, whole = join(config.layout), dist.get_rank(), with_large_fields()
    own = [kept_on_rank(rank, in_arrays(one)) for one in whole[3 * rank : 3 * rank + 3]]
    spread = [sample for some in from_all_large(own) for sample in some]
    held = [local_values(sample)["rollout_routed_experts"] is not None for sample in spread]
    assert held == [at // 3 == rank for at in range(len(whole))]

    save_rollouts(folder, 1, spread)
    for name, write in episode_files([StepData(0, 1, spread, [], {})], None).items():
        write(folder / name)
    dist.barrier()
    from_file = read_rollouts(
        folder / "rollouts/step-000001.jsonl", vocab_size=VOCAB, max_length=256
    )

    def micro_batches(samples):
        batch = accept(samples, spec)
        plan = plan_batch(batch, spec, config, ranks).micro_batches
        found = [[x.tokens, x.positions, x.routed, *(x.kept or ())] for x in plan]
        return found, batch.fingerprint(), [key.tolist() for key in batch.token_keys(spec)]

    expected, *facts = micro_batches(whole)
    for samples in (spread, from_file, read_episodes(folder, ["episodes.json"])[0][0].samples):
        found, *others = micro_batches(samples)
        torch.testing.assert_close(found, expected)
        assert others == facts
    with pytest.raises(InputError, match=r"samples\[1\]: there are no rollout_routed_experts"):
        accept([whole[0], dataclasses.replace(whole[1], rollout_routed_experts=None)], spec)
    return expected


def test_large_fields_reach_only_the_ranks_that_train_on_them(spec, tmp_path):
    config = make_config(spec.folder, {"dp": 2, "cp": 2})
    rows = {
        (token, position, str(experts))
        for plan in on_ranks(hand_round, config, spec, tmp_path)
        for tokens, positions, routed, *_ in plan
        for token, position, experts in zip(
            tokens.tolist(), positions.tolist(), routed.tolist(), strict=False
        )
    }
    none = [[[-1, -1], [-1, -1]]]
    assert rows == {
        (token, position, str((sample.rollout_routed_experts.tolist() + none)[position]))
        for sample in with_large_fields()
        if sample.response_length and any(sample.loss_mask or [1])
        for position, token in enumerate(sample.tokens)
    }


def test_ranks_that_each_read_a_part_of_a_file_make_the_update_of_one(spec, tmp_path):
    def step(out, *flags, **options):
        inputs = ("--model", spec.folder, "--rollouts", tmp_path / "r.jsonl", "--exact", "--lr", 1)
        return command("step", *inputs, "--out", tmp_path / out, *flags, **options)

    rows = [json.dumps(vars(one), default=np.ndarray.tolist) for one in with_large_fields()]
    (tmp_path / "r.jsonl").write_text("\n".join(rows))
    assert step("one")[0] == step("two", "--dp", 2, ranks=2)[0] == 0
    assert model_bytes(tmp_path / "two") == model_bytes(tmp_path / "one")
    rows.append(rows[0].replace('"group_index": 0', '"group_index": "0"'))
    (tmp_path / "r.jsonl").write_text("\n".join(rows))
    status, _, error = step("bad", "--dp", 2, ranks=2)
    assert status == 2
    assert "r.jsonl:12: group_index is '0' here and 0 at" in error


@pytest.mark.parametrize("tokens", [1, 7, 130])
def test_advantages_do_not_notice_how_many_samples_are_taken_at_once(monkeypatch, tokens):
    batch = TokenBatch(make_samples())
    values, penalties = torch.randn(2, len(batch.new_column()), generator=torch.manual_seed(0))

    def columns(whiten):
        algorithm = Algorithm(name="ppo", gamma=0.9, whiten=whiten, mixed_rewards="average")
        return rollouts.Rollouts(batch).advantages(algorithm, values, penalties)

    advantages, returns = columns(whiten=False)
    monkeypatch.setattr(rollouts, "_SPAN_TOKENS", tokens)
    assert all(map(torch.equal, columns(whiten=False), (advantages, returns)))
    whitened = rl_cp.whiten(advantages, None, mask=batch.lengths.loss_mask)
    torch.testing.assert_close(columns(whiten=True), (whitened, returns), rtol=1e-6, atol=0)
