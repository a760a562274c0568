import sys

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs a real model's files, or a real server")


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes Python files into `tmp_path`, and undoes what loading them adds to the path."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source, encoding="utf-8", newline="")
        return tmp_path

    return write
