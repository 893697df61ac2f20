"""Answers that were left in the store. Each is read when the script is about to get it, and no sooner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.tools.prompt import details_of

#: So many answers are read at once to try a type on them, and the first so many are kept.
_AT_ONCE = 1000


class Unread(NamedTuple):
    """Stands for a result in the inbox. With an ``agent``, the script asked for details."""

    tool: Tool
    answered: ev.CallAnswered
    agent: str | None = None


def is_stashed(ending: ev.CallAnswered | ev.CallFailed | None) -> bool:
    return isinstance(getattr(ending, "answer", None), ev.Stashed)


def recorded_result(call: Call, ending: ev.CallAnswered | ev.CallFailed) -> Any:
    if not (isinstance(ending, ev.CallAnswered) and is_stashed(ending)) or ending.masked:
        return call.tool.result_of(ending)
    return call.read[1] if call.read and call.read[0].answer is ending.answer else Unread(call.tool, ending)


async def try_types(calls: Sequence[Call], bus: Bus) -> None:
    """The replay rules need to know whether a recorded answer fits today's ``output_type``."""
    endings = ((call, record.ending) for call in calls if (record := bus.history.records.get(call.identity)))
    in_doubt = [
        (call, ending)
        for call, ending in endings
        if isinstance(ending, ev.CallAnswered) and is_stashed(ending) and (call.tool.output_schema or ending.misfit)
    ]
    for first in range(0, len(in_doubt), _AT_ONCE):
        some = in_doubt[first : first + _AT_ONCE]
        for (call, ending), whole in zip(some, await bus.whole([ending for _, ending in some]), strict=True):
            if isinstance(result := call.tool.result_of(whole), Exception) or not first:
                call.read = ending, result


async def read(results: dict[int, Any], bus: Bus) -> None:
    """Put its result in place of each ``Unread``."""
    unread = {slot: result for slot, result in results.items() if isinstance(result, Unread)}
    answers = await bus.whole([each.answered for each in unread.values()])
    for (slot, (tool, _, agent)), answered in zip(unread.items(), answers, strict=True):
        result = tool.result_of(answered)
        results[slot] = (
            result if agent is None or isinstance(result, Exception) else details_of(result, answered, agent)
        )
