import os
import sys

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs a real model's files, or a real server")


@pytest.fixture
def offline(monkeypatch):
    """No client may trace, use a proxy, or find a key or an address in the environment."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OTEL_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "1")


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes Python files into `tmp_path`, and undoes what loading them adds to the path."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source, encoding="utf-8", newline="")
        return tmp_path

    return write
