"""How one pass over a script ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.runs import RemoteRun
from airflow_managed_agents.script.source import Script


@dataclass(frozen=True)
class Done:
    value: Any


@dataclass(frozen=True)
class Failed:
    """
    :param raised: An exception left the script, or it caught too many failures. Otherwise the host ended it.
    :param calls: Those that were parked or unknown by then.
    :param failed_call: The number of the call whose failure this is, if it is one.
    :param max_failures: That option's value, if the script went past it.
    """

    error: Exception
    line: int | None = None
    raised: bool = False
    calls: Sequence[Call] = ()
    failed_call: int | None = None
    max_failures: float | None = None


@dataclass(frozen=True)
class Restart:
    """These conversations had to be forgotten, so the script must run again from its first line."""

    conversations: list[Conversation]
    #: The reason for the first of them.
    why: str


@dataclass(frozen=True)
class Waiting:
    """
    The script cannot end in this try.

    :param calls: What it waits for: a retry of a parked call, the settling of an unknown one, or a release.
    :param unmatched: The recorded calls that keep the held ones back.
    """

    calls: Sequence[Call] = ()
    unmatched: Sequence[CallRecord] = ()


@dataclass(frozen=True)
class Deferring:
    """The whole run waits for ``runs`` or for a moment, and goes on from there in another worker."""

    event: ev.Deferred
    runs: Sequence[RemoteRun]
    #: The inputs as they were checked, and a table's rows or files. The next worker must be given the same.
    began_with: dict[str, Any] = field(default_factory=dict)


Outcome = Done | Failed | Restart | Waiting | Deferring


def ending_of(outcome: Outcome | None, scope: str, script: Script) -> ev.ScriptEnded:
    event = ev.ScriptEnded(scope=scope, outcome="returned" if isinstance(outcome, Done | None) else "halted")
    match outcome:
        case Failed(raised=True):
            event.outcome, event.line = "raised", outcome.line
        case Failed(line=int(line)) | Waiting(calls=[Call(error=Exception(), line=int(line)), *_]):
            event.line = line if script.is_authors(line) else None
    match outcome:
        case Failed():
            event.failed_call, event.max_failures = outcome.failed_call, outcome.max_failures
        case Waiting(calls=[Call(ending=ev.CallFailed(), number=number), *_]):
            event.failed_call = number
    return event


def record_holds(bus: Bus, scope: str, outcome: Waiting) -> None:
    for call in (call for call in outcome.calls if call.state is State.HELD):
        which: dict[str, Any] = {"call": call.identity, "number": call.number, "tool": call.tool.name}
        arguments, key = masked(call.arguments), masked(call.key)
        bus.emit(ev.CallHeld(**which, scope=scope, line=call.line, arguments=arguments, key=key))
    bus.emit(ev.Unasked(scope=scope, calls=[record.start.call for record in outcome.unmatched]))
