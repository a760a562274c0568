import functools

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model of that kind."""
    from megatron_fixtures import make_model

    return functools.cache(lambda name: make_model(tmp_path_factory.mktemp(name), name))
