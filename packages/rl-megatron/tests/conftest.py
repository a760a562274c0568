import functools

import pytest
import torch
from megatron_fixtures import make_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model of that kind."""

    @functools.cache
    def folder(name, **changes):
        return make_model(tmp_path_factory.mktemp(name), name, **changes)

    return folder


@pytest.fixture(autouse=True)
def _one_thread():
    """On tensors this small, threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
