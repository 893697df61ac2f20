"""How an exception gets into the sandbox, and what is made of one that comes out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_monty as monty

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.script.rewrite import Program
from airflow_managed_agents.script.steps import Killed, Raised
from airflow_managed_agents.script.waits import Cancelled

_SCRIPT_FEED = "<python-input-1>"
#: The built-in exception that each of ours travels as. See ``runtime/errors.py``.
_CARRIERS = {AgentRejected: "IsADirectoryError", AgentFailed: "NotADirectoryError", Cancelled: "KeyboardInterrupt"}
_NAMES = {
    "IsADirectoryError": "AgentRejected",
    "NotADirectoryError": "AgentFailed",
    "KeyboardInterrupt": "CancelledError",
}
_CARRIED = re.compile(r"(?s)(.*)\0\d+\0(\w+)")


def settled(result: Any) -> Any:
    """A value or an exception, as Monty takes it for a future."""
    if not isinstance(result, Exception):
        return {"return_value": result}
    carrier = next(name for kind, name in _CARRIERS.items() if isinstance(result, kind))
    return {"exc_type": carrier, "message": str(result)}


def out_of_time(limits: Mapping[str, float], lines: Sequence[int] = ()) -> Raised:
    return Raised(
        "TimeoutError",
        f"the script itself ran for more than {limits.get('max_duration_secs', 0):g} s, waiting "
        "and a busy machine excluded. Look for an endless loop, or raise resource_limits['max_duration_secs'].",
        lines,
    )


def explained(error: monty.MontyError, limits: Mapping[str, float], program: Program | None = None) -> Raised:
    if isinstance(error, monty.MontyCrashedError) and error.timed_out:
        return out_of_time(limits)
    if isinstance(error, monty.MontyCrashedError) and re.search("SIG(KILL|TERM|INT|HUP)", str(error)):
        return Killed(
            "RuntimeError", "the sandbox crashed, since its process was killed. Is the worker short of memory?"
        )
    if isinstance(error, monty.MontyCrashedError):  # Its text is the worker's own, and may hold the host's paths.
        return Raised("RuntimeError", "the sandbox crashed. Look for very deep nesting or a very large value.")
    if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
        return Raised(type(error).__name__, str(error))
    spans = [(f.line, f.column - 1, f.end_column - 1) for f in error.traceback() if f.filename == _SCRIPT_FEED]
    lines = program.authors_lines(spans) if program and spans else []
    kind, _, message = error.display("type-msg").partition(": ")
    if kind == "TimeoutError" and "time limit exceeded" in message:
        return out_of_time(limits, lines)
    if kind == "MemoryError":
        message += ". Keep less in variables, or raise resource_limits['max_memory']."
    if carried := _CARRIED.fullmatch(message):
        message, kind = carried.groups()
    return Raised(_NAMES.get(kind, kind), message, lines)
