"""How a model's script ended, as plain data: a retry reads it back, and the model is told of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_managed_agents.journal.codec import Codec

#: In characters. More than this would crowd everything else out of a model's context.
MAX_RESULT = 100_000
MAX_PRINTED = 10_000
_MAX_LISTED = 60_000


@dataclass(kw_only=True)
class CallSummary:
    """A call that gave the script an ``answer``, or an ``error`` to catch. Both are text, as the model reads them."""

    identity: str
    tool: str
    arguments: dict[str, Any]
    answer: str | None = None
    error: str | None = None
    key: str | None = None
    at_most_once: bool = False
    #: A corrected script that repeats it pays nothing and uses none of the budget.
    reusable: bool = False
    #: This script was such a corrected one.
    inherited: bool = False
    conversation: str | None = None
    handle: str | None = None
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def outcome(self) -> Literal["answered", "rejected", "failed"]:
        """Format 1 stores this only as the reason with which ``error`` begins."""
        if self.error is None:
            return "answered"
        return "failed" if self.error.startswith(("crashed:", "timeout:")) else "rejected"

    def shown(self, room: int) -> dict[str, str]:
        arguments = [f"{name}={value!r}" for name, value in self.arguments.items()]
        arguments += [f"key={self.key!r}"] if self.key else []
        ending = {"error": self.error} if self.error else {"result": cut(self.answer or "", room)}
        return {"call": f"{self.tool}({cut(', '.join(arguments), max(room // 4, 200))})", **ending}


@dataclass(kw_only=True)
class Report:
    """``refused``: it never ran. ``over_budget``: it was stopped for asking too much."""

    status: Literal["refused", "failed", "over_budget", "succeeded"]
    result: Any = None
    error: str = ""
    printed: str = ""
    calls: list[CallSummary] = field(default_factory=list)
    #: What it took from the budget, by tool.
    spent: dict[str, int] = field(default_factory=dict)

    def stored(self) -> dict[str, Any]:
        return _REPORT.encode(self) | {"calls": list(map(_CALL.encode, self.calls))}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Report":
        return _REPORT.decode(stored | {"calls": list(map(_CALL.decode, stored["calls"]))})

    def reply(self, calls_left: int) -> dict[str, Any]:
        """What the model is given, unless it is asked for a correction."""
        reply: dict[str, Any] = {"result": self.result}
        if self.status != "succeeded":
            reply = {"error": self.error, "finished_calls": listed(self.calls)}
        return {**reply, **({"printed": self.printed} if self.printed else {}), "calls_left": calls_left}

    def correction(self) -> str:
        """What the model needs to mend the script."""
        parts = [self.error]
        if self.printed:
            parts.append(f"It printed:\n{self.printed}")
        done = [call for call in self.calls if call.at_most_once]
        free = [call for call in self.calls if call.reusable and not call.at_most_once]
        others = [call for call in self.calls if not call.reusable]
        for calls, heading in (
            (done, "These actions have happened. Your next script must repeat these calls exactly; none is sent again"),
            (free, "These calls finished. Your next script gets them free if it repeats them exactly"),
            (others, "These calls finished too. To repeat one counts as a new call, so reuse what you can"),
        ):
            if calls:
                rows = (json.dumps(row, ensure_ascii=False) for row in listed(calls))
                parts.append("\n".join([f"{heading}:", *rows]))
        return "\n\n".join(parts)


_REPORT = Codec(Report, "status", "result", "error", "printed", "calls", "spent")
_CALL = Codec(
    CallSummary,
    *("call", "tool", "arguments", "answer", "error", "key", "at_most_once", "reusable", "inherited", "conversation"),
    *("handle", "seconds", "input_tokens", "output_tokens"),
    renamed={"call": "identity"},
)


def listed(calls: Sequence[CallSummary]) -> list[dict[str, str]]:
    """The calls as the model reads them. The more there are, the less of each is shown."""
    return [call.shown(max(_MAX_LISTED // len(calls), 100)) for call in calls]


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... [cut at {limit:,} of {len(text):,} characters]"
