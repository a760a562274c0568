import functools

import pytest
import torch
from megatron_fixtures import command, make_model, make_samples, write_rollouts


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: wide matrices, real models and real servers")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model of that kind."""

    @functools.cache
    def folder(name, **changes):
        return make_model(tmp_path_factory.mktemp(name), name, **changes)

    return folder


@pytest.fixture
def step(tiny, tmp_path):
    """Runs the command into a folder of `tmp_path`, and returns its output or its error."""
    rollouts = write_rollouts(tmp_path / "rollouts.jsonl", make_samples())

    def run(out, *flags, model="llama", status=0, **options):
        inputs = ("--model", tiny(model), "--rollouts", rollouts, "--out", tmp_path / out)
        found, printed, error = command("step", *inputs, *flags, **options)
        assert found == status, error
        return error if status else printed

    return run


@pytest.fixture(autouse=True)
def _one_thread():
    """On tensors this small, threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
