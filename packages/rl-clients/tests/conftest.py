import asyncio
import contextlib
import inspect

import pytest
from clients_fake import FakeServer


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: too long for every run of the tests")


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("RL_CLIENTS_API_KEY", raising=False)
    monkeypatch.delenv("RL_CLIENTS_ADMIN_KEY", raising=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run this folder's async tests, each on a loop of its own, and stop their fake servers."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters

    async def run():
        async with contextlib.AsyncExitStack() as FakeServer.cleanup:
            async with asyncio.timeout(240 if pyfuncitem.get_closest_marker("slow") else 60):
                await pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})

    asyncio.run(run())
    return True
