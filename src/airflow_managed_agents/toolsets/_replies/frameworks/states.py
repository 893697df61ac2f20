"""The answer in what a framework returns whole: a graph's state, a chat's result, or a list of a run's events."""

from collections.abc import Collection
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.frameworks.known import reader_for
from airflow_managed_agents.toolsets._replies.frameworks.langgraph import (
    LangGraphReader,
    check_executor,
    is_final_state,
)
from airflow_managed_agents.toolsets._replies.frameworks.strands import StrandsReader, check_team, is_message
from airflow_managed_agents.toolsets._replies.shapes import at
from airflow_managed_agents.toolsets._replies.signals import METADATA_KEYS, check_report
from airflow_managed_agents.toolsets.call import AgentCall


def answer_in_state(value: Any, call: AgentCall, fields: Collection[str] = ()) -> Any:
    """
    Return the answer, which may be empty, or ``value`` itself if that is no framework's or is to be kept whole.

    This raises for a run that failed or did not finish, and gives ``call`` the usage and the parts.

    :param fields: The ``output_type``'s. A state that has one of them is the data itself.
    """
    reader = _read(value, call, fields)
    return value if reader is None else reader.answer_in(value)


def check_state(value: Any, call: AgentCall, fields: Collection[str] = ()) -> Any:
    """As :func:`answer_in_state`, but return ``value``, from which the user's ``read_answer`` will pick."""
    _read(value, call, fields)
    return value


def is_state(value: Any) -> bool:
    return _reader_of(value) is not None


def _read(value: Any, call: AgentCall, fields: Collection[str]) -> Reader | None:
    check_executor(value)
    check_team(value)
    if (kind := _reader_of(value)) is None:
        return None
    reader = kind(call, fields)
    for event in value if isinstance(value, list) else [value]:
        if not kind.judges_errors:
            check_report(event)
        reader.add(event)
    reader.finish()
    return reader


def _reader_of(value: Any) -> type[Reader] | None:
    if isinstance(value, dict):
        return _reader_of_state(value)
    kind = reader_for(value[0]) if isinstance(value, list) and value else None
    return kind if kind and kind.is_run(value) else None


def _reader_of_state(value: dict[str, Any]) -> type[Reader] | None:
    """One event of a stream can look like an envelope around a state or a message, and is left to be read as that."""
    if is_message(value):
        return StrandsReader
    kind = reader_for(value)
    if kind is LangGraphReader:
        return kind if is_final_state(value) else None
    if kind is StrandsReader:
        return kind if at(value, "type") == "agent_result" and value.keys() <= METADATA_KEYS | {"message"} else None
    return kind
