import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from airflow_managed_agents.toolsets import calling
from airflow_managed_agents.toolsets.call import current_call


@pytest.fixture
def timeout_counts_from(monkeypatch):
    """
    ``timeout_counts_from(lambda call: call.run_id)`` holds each call's clock until that is true.

    On a busy machine, a short timeout would otherwise end a call before it has come as far as the test needs.
    """

    def hold(is_ready):
        async def start(deadline, seconds):
            while not is_ready(current_call.get()):
                await asyncio.sleep(0.01)
            deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

        @asynccontextmanager
        async def timeout(seconds):
            async with asyncio.timeout(None) as deadline:
                starting = asyncio.create_task(start(deadline, seconds))
                try:
                    yield deadline
                finally:
                    starting.cancel()

        monkeypatch.setattr(calling, "asyncio", SimpleNamespace(**vars(asyncio) | {"timeout": timeout}))

    return hold
