"""Preloading, which must save time without carrying anything between launches."""

import os
import sys

import psutil
import pytest

from rl_testing import run_ranks

MODULE = """
import os
IMPORTED_BY = os.getpid()
MODE = os.environ.get("RL_TESTING_MODE")
os.environ["RL_TESTING_SET_AT_IMPORT"] = "yes"
calls = []
"""


def use_module():
    module = sys.modules["slow_module"]
    module.calls.append(1)
    return (
        module.IMPORTED_BY,
        module.MODE,
        len(module.calls),
        os.environ["RL_TESTING_SET_AT_IMPORT"],
    )


def test_a_module_is_imported_once_and_only_for_those_who_ask(tmp_path, monkeypatch):
    def launch():
        (result,) = run_ranks(use_module, 1, preload=["slow_module"])
        return result

    (tmp_path / "slow_module.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    first_server, *seen = launch()
    assert seen == [None, 1, "yes"]

    monkeypatch.setenv("RL_TESTING_NEVER_READ", "1")
    monkeypatch.setenv("RL_TESTING_SET_AT_IMPORT", "yes")  # As importing it here would.
    assert launch() == (first_server, None, 1, "yes")

    monkeypatch.setenv("RL_TESTING_MODE", "changed")
    second_server, *seen = launch()
    assert seen == ["changed", 1, "yes"]
    assert not psutil.pid_exists(first_server)

    monkeypatch.delenv("RL_TESTING_SET_AT_IMPORT")

    def traces():
        return "slow_module" in sys.modules, os.getenv("RL_TESTING_SET_AT_IMPORT")

    assert run_ranks(traces, 1) == [(False, None)]
    assert not psutil.pid_exists(second_server)


def test_a_failed_preload_names_its_cause_and_leaves_nothing():
    with pytest.raises(ImportError, match="No module named 'no_such_module'"):
        run_ranks(os.getpid, 1, preload=["colorsys", "no_such_module"])
    assert run_ranks(lambda: "no_such_module" in sys.modules, 1) == [False]
