import pytest
import torch

from rl_attention import attention


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the quick run")


@pytest.fixture(scope="session")
def compiled():
    """Fills numba's cache, so that several ranks do not each compile the kernels."""
    x = torch.zeros(1, 1, 1, requires_grad=True)
    attention(x, x, x, [0, 1]).backward()
