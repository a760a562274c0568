"""The pytest plugin. Loading it must not import torch."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda(count=1): skip unless this many GPUs are visible")


def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers("cuda"):
        import torch

        count = mark.args[0] if mark.args else mark.kwargs.get("count", 1)
        if (found := torch.cuda.device_count()) < count:
            pytest.skip(f"needs {count} CUDA GPU(s), found {found}")
