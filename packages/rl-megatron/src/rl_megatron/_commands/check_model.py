"""`check-model`: compare a model with `transformers`, and with itself at other layouts."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from rl_megatron._commands.digests import Digests, compare, digest_state
from rl_megatron._commands.verify import default_layouts
from rl_megatron._config import Algorithm, Layout, Lora, Optimizer, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.find import find_config, find_policy
from rl_megatron._families.generic_limits import needs_family
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import place_weights
from rl_megatron._generate.interface import Request

T = TypeVar("T")

_SCORED = 32  # tokens at the end of each sample, which keeps `transformers`' logits small
_SCORE_TOLERANCE = 2e-3  # of a log-probability, in float32
_GRADIENT_TOLERANCE = 5e-3  # of each tensor's norm
_NORM_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}  # between the two modes' gradient norms


def check_model(
    config: TrainerConfig, *, max_length: int | None = None, layouts: Sequence[Layout] | None = None
) -> bool:
    """Compare `config.model` with `transformers`, then run `check_conformance`.

    It prints a line for each check, and returns whether all passed.

        assert check_model(TrainerConfig(model="my-model", family="mine.py:FAMILY"))

    Args:
        max_length: By default the samples pass the model's windows and the length from which its
            rotary embedding is scaled, which can be slow. This caps them.
    """
    if max_length is not None and max_length < 2:
        raise InputError(f"--max-length {max_length}: it must be at least 2")
    _check_has_family(config)
    plain = _changed(config, layout=Layout(), lora=Lora(), dtype="float32", exact=False)
    spec = find_policy(plain)
    limit = min(spec.context_length, max_length or spec.context_length)
    marks = {*spec.windows, *(rotary.original_length for rotary in declared(spec.model, Rotary))}
    edges = sorted(mark for mark in marks if mark and mark < spec.context_length)
    lengths = sorted({min(limit, edge + _SCORED + 1) for edge in (_SCORED, *edges)})
    if missed := [f"{edge:,}" for edge in edges if edge + 1 >= limit]:
        print(f"not reached: the windows or rotary scaling at {', '.join(missed)} tokens")
    scores, gradients = _on_ranks(_differences, plain, lengths)
    worst = max(gradients, key=lambda name: (math.isnan(gradients[name]), gradients[name]))
    passed = [
        _report(f"scores at {length:,} tokens against transformers", gap, _SCORE_TOLERANCE)
        for length, gap in zip(lengths, scores, strict=True)
    ]
    name = f"gradients against transformers (worst: {worst})"
    passed.append(_report(name, gradients[worst], _GRADIENT_TOLERANCE))
    return check_conformance(config, layouts=layouts) and all(passed)


def check_conformance(config: TrainerConfig, *, layouts: Sequence[Layout] | None = None) -> bool:
    """Check that a model's blocks give one result however they are run. It needs no reference.

    In exact mode every layout must give the same bits, decoding must score as training does, and a
    sample must score the same in a prefix tree as alone. The default mode, with no trees, must come
    close. It prints a line for each check, and returns whether all passed.

    Args:
        layouts: To compare with one rank. By default, each axis alone.
    """
    _check_has_family(config)
    # Short chunks let CP cut these short samples.
    exact = _changed(config, exact=True, exact_chunk=16, exact_tree_tokens=2048, layout=Layout())
    if layouts is None:
        pairs = ((x.split("=") for x in text.split(",")) for text in default_layouts(exact))
        layouts = [Layout.model_validate({key: int(n) for key, n in each}) for each in pairs]
    configs = {_label(x): _changed(exact, layout=x) for x in (Layout(), *layouts)}
    for each in configs.values():
        find_policy(each)  # refuse an impossible layout before any work
    outcomes: list[_Outcome] = []

    def digests(config: TrainerConfig) -> Digests:
        outcomes.append(_on_ranks(_sample_and_step, config))
        return outcomes[-1].digests

    same = compare({name: functools.partial(digests, x) for name, x in configs.items()}, "layout")
    default = _on_ranks(
        _sample_and_step, _changed(exact, exact=False, layout=Layout(share_prompts=False))
    )
    return all(
        [
            same,
            _report("decoding against training", max(x.decoding_gap for x in outcomes), 0),
            _report("trees against single samples", max(x.tree_gap for x in outcomes), 0),
            _report(
                "the default mode's gradient norm against exact mode's",
                abs(default.gradient_norm / outcomes[0].gradient_norm - 1),
                _NORM_TOLERANCES[config.dtype],
            ),
        ]
    )


def _check_has_family(config: TrainerConfig) -> None:
    """A model without one runs on `transformers`' layers, so there is nothing to compare."""
    if (spec := find_config(config.model, "--model", config)).is_generic:
        raise needs_family(spec, "check-model")


class _Outcome(NamedTuple):
    digests: Digests
    decoding_gap: float
    tree_gap: float
    gradient_norm: float


def _sample_and_step(config: TrainerConfig) -> _Outcome:
    import torch

    from rl_megatron._run.trainer import Trainer

    trainer, spec = Trainer(config), find_policy(config)
    policy = trainer.policy
    tokens = _random_tokens(spec, min(90, spec.context_length))
    third = len(tokens) // 3
    prompt = tokens[:third]
    (answers,) = trainer.sample([Request(prompt, [1, 2, 3], min(8, third), 1.0, 1.0)])
    drawn = [
        Sample([*prompt, *x.tokens], len(x.tokens), 0.0, 0, rollout_vocab_size=x.vocab_size)
        for x in answers
    ]
    decoded = torch.tensor([value for answer in answers for value in answer.log_probs or ()])
    decoding_gap = (policy.forward(drawn).cpu() - decoded).abs().max().item()

    # A tree that forks twice, a sample that shares nothing, and the shortest there can be.
    paths = tokens, prompt + tokens[::-2], tokens[: 2 * third] + prompt, tokens[::-1], tokens[5:7]
    samples = [Sample.unscored(path, max(1, 3 * len(path) // 4)) for path in paths]
    alone = torch.cat([policy.forward([sample]) for sample in samples])
    scores = policy.forward_backward(samples, lambda x: -x.scores / len(alone)).scores
    norm = policy.optimizer_step()
    found = {"the answers": decoded.tolist(), "the scores": scores.tolist(), "grad_norm": norm}
    digests = {name: repr(value) for name, value in found.items()} | digest_state(trainer)
    return _Outcome(digests, decoding_gap, (scores - alone).abs().max().item(), norm)


def _differences(config: TrainerConfig, lengths: list[int]) -> tuple[list[float], dict[str, float]]:
    """The largest gap between the scores at each length, and each gradient's relative error."""
    import torch
    import transformers
    from transformers.utils import logging

    from rl_megatron._algorithm.learner import Learner
    from rl_megatron._learner.learner import trained_network_of
    from rl_megatron._model.arithmetic import main_grad
    from rl_megatron._model.gather import whole_tensors

    learner = Learner(config)
    network = trained_network_of(learner)
    spec, device = network.spec, network.ranks.device
    logging.disable_progress_bar()
    theirs = getattr(transformers, spec.family.architecture).from_pretrained(
        spec.folder, dtype=torch.float32, trust_remote_code=False
    )
    theirs.to(device)
    gaps = []
    for length in lengths:
        tokens, scored = _random_tokens(spec, length), min(_SCORED, length - 1)
        ours = learner.forward_backward([Sample.unscored(tokens, scored)], lambda x: x.scores)
        ids = torch.tensor([tokens], device=device)
        logits = theirs(ids[:, :-1], logits_to_keep=scored, use_cache=False).logits[0, -scored:]
        expected = logits.log_softmax(1).gather(1, ids[0, -scored:, None]).flatten()
        expected.sum().backward()
        gaps.append((ours.scores - expected).abs().max().item())
    learner.optimizer_step()  # it leaves the summed gradient in the buffers

    params = theirs.named_parameters()
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in params}
    # A gradient that is zero but for rounding, as a key bias's is, has no norm to go by.
    floor = 1e-3 * max(grad.norm().item() for grad in grads.values())
    loaded = place_weights(list(spec.tensors), as_loaded=True)
    places = {tensor.name: loaded[weight] for weight, tensor in spec.tensors.items()}
    errors = {}
    for name, grad in whole_tensors(
        network.weights, network.ranks, torch.float32, lambda weight: main_grad(weight.param)
    ):
        place = places[name]
        if missing := [x for x in place.stored if x not in grads]:
            raise InputError(f"transformers' model has no {missing[0]}; give its loaded_name")
        expected = place.read(lambda name, box: grads[name][box])
        errors[name] = (grad - expected).norm().item() / max(expected.norm().item(), floor)
    return gaps, errors


def _random_tokens(spec: ModelSpec, length: int) -> list[int]:
    """Never a placeholder, or the padding's id, whose embedding gets no gradient in theirs."""
    unused = {spec.pad_token_id, *spec.reserved_ids}
    return random.Random(length).choices(sorted({*range(spec.vocab_size)} - unused), k=length)


def _on_ranks(work: Callable[..., T], config: TrainerConfig, *arguments: Any) -> T:
    import torch.distributed as dist

    from rl_megatron._dist.launch import launch

    if launched_size() or dist.is_initialized():
        raise InputError("the check starts each layout's ranks itself; run it outside any job")
    return launch(config.layout, functools.partial(work, config, *arguments), for_check=True)


def _changed(config: TrainerConfig, **changes: Any) -> TrainerConfig:
    """With nothing but the policy, and no setting that `transformers` would not share."""
    plain = {"algorithm": Algorithm(), "optimizer": Optimizer(lr=1e-3), "temperature": 1.0}
    return config.model_copy(update=plain | {"expert_balance_coef": 0.0} | changes)


def _label(layout: Layout) -> str:
    changed = layout.model_dump(exclude_defaults=True)
    return ",".join(f"{key}={value}" for key, value in changed.items()) or "dp=1"


def _report(name: str, difference: float, tolerance: float) -> bool:
    passed = difference <= tolerance
    verdict = "ok" if passed else f"FAILED, above {tolerance:g}"
    print(f"{name}: {difference:.2g}  {verdict}", flush=True)
    return passed
