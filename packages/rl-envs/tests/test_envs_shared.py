import asyncio
from contextlib import asynccontextmanager

import pytest

from rl_envs._shared import SharedContext


def outcomes(server, users, **options):
    async def use(shared):
        async with asyncio.timeout(0.2), shared.use() as value:
            await asyncio.sleep(0)
            return value

    async def main():
        shared = SharedContext(asynccontextmanager(server), **options)
        found = await asyncio.gather(*(use(shared) for _ in range(users)), return_exceptions=True)
        assert len(asyncio.all_tasks()) == 1
        return found

    return asyncio.run(main())


def test_users_share_a_server_up_to_its_limit_and_it_ends_in_the_task_that_began_it():
    begun, ended = [], []

    async def server():
        begun.append(asyncio.current_task())
        yield len(begun)
        ended.append(asyncio.current_task())

    assert outcomes(server, 5, most_uses=3) == [1, 1, 1, 2, 2]
    assert set(begun) == set(ended)


@pytest.mark.parametrize(("hangs", "kind"), [(False, OSError), (True, TimeoutError)])
def test_a_server_that_does_not_start_holds_up_nobody(hangs, kind):
    async def server():
        if hangs:
            await asyncio.Event().wait()
        raise OSError
        yield

    assert list(map(type, outcomes(server, 3))) == [kind] * 3
