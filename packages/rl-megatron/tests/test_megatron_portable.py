"""An exact run has the digest that is written down, on any processor, and that run is right."""

import contextlib
import functools
import itertools
import math
import os
import platform
import subprocess
import sys

import megatron_pinned_runs
import pytest
import torch
from megatron_families import DENSE, MIXTURES
from megatron_fixtures import make_config, on_ranks
from megatron_pinned_runs import DIGESTS, RUNS, VERSION, config_of, make_run, write_model
from megatron_processors import MACHINES
from megatron_reference import Reference
from torch.utils._python_dispatch import TorchDispatchMode

from rl_megatron import Sample, Trainer
from rl_megatron._config import portable
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron._model.exact import ARITHMETIC_VERSION

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-report` tries a GPU")

# They move or choose values, or IEEE 754 says how they round.
PORTABLE_OPERATORS = """
    _to_copy _unsafe_view abs add allreduce amax aminmax arange cat clamp clone constant_pad_nd copy
    detach div empty empty_like fill full full_like gather index index_copy index_put index_select
    lift_fresh masked_fill max mul nan_to_num neg new_empty new_full new_ones new_zeros ones
    ones_like pad reciprocal rsub scalar_tensor select_backward set sign slice_backward sort stack
    sub where zero zeros zeros_like
"""
# On a CPU these add one term after another, whatever its vectors.
SEQUENTIAL_OPERATORS = "cumsum index_add scatter_add"


class AnotherProcessor(TorchDispatchMode):
    """Changes the result of every operator whose last bit some processor might change."""

    def __init__(self):
        super().__init__()
        self.changed = set()
        self._kept = {*PORTABLE_OPERATORS.split(), *SEQUENTIAL_OPERATORS.split()}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.__name__.split(".")[0].rstrip("_")
        is_fused = (kwargs or {}).get("alpha", 1) != 1  # only some processors round it once
        is_product = name == "pow" and isinstance(args[1], int | float) and args[1] in (1, 2)
        if func.is_view or is_product or (name in self._kept and not is_fused):
            return result
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                x.mul_(1.01)
                self.changed.add(name)
        return result


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder(name):
        write_model(name, path := tmp_path_factory.mktemp(name))
        return path

    return folder


def check_against_float64(name, config, steps):
    reference = Reference(config)
    for network in (reference.policy, reference.frozen, reference.critic):
        network.double()
    reference.policy.config._experts_implementation = "eager"  # the grouped one has no float64
    samples = steps[0][0]
    expected = torch.cat([reference.score(reference.policy, one)[0] for one in samples])
    gaps = expected - torch.tensor([x for one in samples for x in one.rollout_log_probs])
    assert gaps.abs().mean() < (2e-6 if config.dtype == "float32" else 0.03)
    for samples, metrics in steps if name in ("ppo", "gspo") else ():
        for key, value in reference.update(samples).items():
            assert metrics[key] == pytest.approx(value, rel=1e-4, abs=1e-6), key


@on_cpu
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_right_and_no_bit_of_it_comes_from_torch_s_own_functions(model, name):
    def run(config):
        os.environ["RL_PPO_FUSED_KERNEL"] = "torch"  # which must not matter
        with AnotherProcessor() as processor:
            digest, steps = make_run(name, config.model)
        check_against_float64(name, config, steps)
        return digest, sorted(processor.changed)

    ((digest, changed),) = on_ranks(run, config_of(name, model(name)))
    assert (digest, ARITHMETIC_VERSION) == (DIGESTS[name], VERSION), f"suspects: {changed}"


ALGORITHMS = [
    *({"name": name} for name in ("grpo", "ppo", "dapo", "sft", "kto", "reward_model")),
    {"name": "grpo", "loss": "cispo", "epochs": 2, "kl_coef": 0.1, "kl_in_reward": True},
    {"name": "grpo", "advantage": "leave_one_out", "kl_coef": 0.1, "kl_estimator": "k2"},
    {"name": "dpo", "variant": "ipo"},
    {"name": "dpo", "variant": "simpo"},
]


@on_cpu
@pytest.mark.slow
def test_nor_does_any_bit_of_the_other_families_and_algorithms(tiny):
    samples = [
        Sample([at // 2 + 3, 9, *range(10 * at, 11 * at + 3)], at + 3, 1.0 - at % 2, at // 2)
        for at in range(4)
    ]

    def updates(config, processor):
        with processor:
            trainer = Trainer(config)
            rows = [trainer.update(samples) for _ in range(2)]
        return [{key: row[key] for key in row if not depends_on_machine(key)} for row in rows]

    def compare(_, configs):
        for config in configs:
            plain = updates(config, contextlib.nullcontext())
            assert updates(config, other := AnotherProcessor()) == plain, (config, other.changed)
            assert plain[0]["weights_digest"] != plain[1]["weights_digest"]

    pairs = zip([*DENSE, *MIXTURES], itertools.cycle(ALGORITHMS))
    configs = [make_config(tiny(name), {}, algorithm, exact=True) for name, algorithm in pairs]
    on_ranks(compare, configs[0], configs)


def test_another_processor_would_show():
    x = torch.arange(4.0)
    with AnotherProcessor() as processor:
        changed, kept = x.exp(), x * x
    assert (processor.changed, kept.tolist()) == ({"exp"}, [0, 1, 4, 9])
    assert not torch.equal(changed, x.exp())


@on_cpu
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="stands in for older x86 processors")
@pytest.mark.parametrize("machine", MACHINES)
def test_older_processors_have_the_same_digests(machine):
    command = [sys.executable, megatron_pinned_runs.__file__]
    subprocess.run(command, env=os.environ | MACHINES[machine], check=True)


def test_the_scalar_functions_are_within_a_last_place_of_the_c_library_s():
    for x in (n / 16 for n in range(1, 51)):
        found = [portable.cos(x), portable.log(x), portable.power(x, -0.3), portable.power(x, 99)]
        assert found == pytest.approx([math.cos(x), math.log(x), x**-0.3, x**99], rel=3e-16, abs=0)
    assert [portable.power(0.0, 5), portable.power(0.9, 10**9), portable.cos(math.pi)] == [0, 0, -1]
