"""What the tools that run in the worker itself share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_core import PydanticSerializationError, to_jsonable_python

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.threads import DaemonExecutor
from airflow_managed_agents.toolsets.answers import check_size

_THREADS = DaemonExecutor()

#: True while code runs on behalf of a workflow's tool.
in_workflow: ContextVar[bool] = ContextVar("managed_agents_in_workflow", default=False)


@contextmanager
def as_part_of_a_workflow() -> Iterator[None]:
    token = in_workflow.set(True)
    try:
        # pydantic-ai's own pool runs at most 40 blocking functions at once, whatever max_concurrency says.
        with AbstractAgent.using_thread_executor(_THREADS):
            yield
    finally:
        in_workflow.reset(token)


def storable(value: Any) -> Any:
    try:
        data = to_jsonable_python(value, inf_nan_mode="constants")
    except (ValueError, PydanticSerializationError) as error:
        raise TerminalAgentError(f"The tool's result cannot be JSON: {error}", reached=Reached.YES) from error
    check_size(data if isinstance(data, str) else json.dumps(data, ensure_ascii=False))
    return data
