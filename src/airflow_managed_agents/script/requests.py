"""
Answers what one run of a script asks of the host: the functions of ``runtime/host.py``, sleeps and the time.

A script can call those functions itself, with anything. Nothing here does I/O.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from airflow_managed_agents.script.batches import BATCH_SIZE, Batches, slot
from airflow_managed_agents.script.steps import Moment, Output, Raised, RawCall, Sleep, Step
from airflow_managed_agents.script.waits import Waits

MAX_PRINTED_BYTES = 2**20
# A shorter sleep counts as this long. Otherwise a loop of `sleep(0)` would never reach ``max_sleep``.
_SHORTEST_SLEEP = 0.02
#: ``sleep(math.inf)`` is a way to wait until one is cancelled.
_LONGEST_SLEEP = 1e9
#: Answers, as Monty takes them.
_LATER: dict[str, Any] = {"future": ...}
_NONE = {"return_value": None}


class Printer:
    """Keeps what a script prints and logs, over all its runs, up to a limit that it may share with ``another``."""

    def __init__(self, another: "Printer | None" = None) -> None:
        self._room: list[int] = another._room if another else [MAX_PRINTED_BYTES]
        self._pieces: list[tuple[int | None, list[str]]] = []

    def write(self, text: str, level: int | None = None) -> None:
        if self._room[0] < 0:
            return
        data = text.encode()
        if level is not None or not self._pieces or self._pieces[-1][0] is not None:  # Prints come in chunks.
            self._pieces.append((level, []))
        self._pieces[-1][1].append(data[: self._room[0]].decode(errors="ignore"))
        self._room[0] -= len(data) + (level is not None)
        if self._room[0] < 0:
            self._pieces[-1][1].append("\n[The script printed more than the limit of 1 MB. The rest is left out.]\n")

    def take(self) -> list[Output]:
        pieces, self._pieces = self._pieces, []
        return [Output("".join(chunks), level) for level, chunks in pieces]


class Requests:
    def __init__(self, printer: Printer) -> None:
        self._printer, self._batches, self.waits = printer, Batches(), Waits()
        #: The futures of Monty's own sleeps.
        self._sleeps: set[int] = set()
        self.slept = 0.0

    def of_host(self, name: str, args: tuple[Any, ...], future: int, step: Step) -> dict[str, Any]:
        match name.removeprefix("_wf_host_") if name.startswith("_wf_host_") else None, args:
            case "ask", (str(tool), int(line), tuple(positional), dict(keywords)):
                step.calls.append(RawCall(slot(future), tool, _line(line), positional, keywords))
            case "ask_batch", (str(tool), int(line), tuple(keywords), list(rows)) if _fit(keywords, rows):
                step.calls += self._batch(future, tool, line, keywords, rows)
            case "wait", (int(ticket), list(notes), *rest) if self._wait(ticket, future, rest, step):
                self.waits.read(notes)
            case "tell", (list(notes),):
                self.waits.read(notes)
                return _NONE
            case "log", (int(level), str(text)):
                self._printer.write(text, level)
                return _NONE
            case "refuse", (str(message), int(line)):
                step.raised = Raised("", message, [line])
            case _:
                return {"exc_type": "NameError", "message": f"name {name!r} is not defined"}
        return _LATER

    def of_system(self, name: str, args: tuple[Any, ...], future: int, step: Step, now: Moment) -> Any:
        """``None`` denies it."""
        if name in ("asyncio.sleep", "time.sleep"):
            self.slept += max(_SHORTEST_SLEEP, args[0])
        match name:
            case "asyncio.sleep":
                step.sleeps.append(Sleep(slot(future), args[0]))
                self._sleeps.add(future)
                return _LATER
            case "time.sleep":
                step.blocked_for = args[0]
                return _NONE
            case "time.time" if args and args[0].startswith(("time.monotonic", "time.perf_counter")):
                return {"return_value": now.monotonic}
        step.read_wall_clock |= name in ("time.time", "date.today", "datetime.now")
        match name:
            case "time.time":
                return {"return_value": now.wall}
            case "date.today":
                return {"return_value": datetime.fromtimestamp(now.wall, UTC).date()}
            case "datetime.now":
                moment, zone = datetime.fromtimestamp(now.wall, UTC), args[0] if args else None
                return {"return_value": moment.astimezone(zone) if zone else moment.replace(tzinfo=None)}
        return None

    def end(self, step: Step) -> None:
        """
        Hand on the notes that concern the engine, unless the script is in ``time.sleep`` and can be given nothing.
        """
        if step.blocked_for is None:
            step.cancelled = list(dict.fromkeys(map(slot, self.waits.cancelled)))
            step.limits = [(slot(limited), slot(timeout)) for limited, timeout in self.waits.limits]
            self.waits.cancelled, self.waits.limits = [], []

    def settle(self, results: Mapping[int, Any], pending: Callable[[], Collection[int]]) -> dict[int, Any]:
        """Take results by slot, and return those of the futures that they end."""
        ended = self._batches.settle(results)
        if slept := self._sleeps.intersection(ended):
            self._sleeps -= slept
            for future in slept.difference(pending()):  # The timeout of Monty's own `wait`, which has ended early.
                del ended[future]
        return ended

    def _wait(self, ticket: int, future: int, details: list[Any], step: Step) -> bool:
        match details:
            case ["wake"]:
                self.waits.open(ticket, future, "wake")
            case ["call", str(tool), int(line), tuple(positional), dict(keywords)]:
                self.waits.open(ticket, future, "call")
                step.calls.append(RawCall(slot(future), tool, _line(line), positional, keywords))
            case ["sleep" | "timeout" as what, float(seconds)] if seconds >= 0:
                seconds = min(seconds, _LONGEST_SLEEP)
                self.waits.open(ticket, future, what, seconds)
                self.slept += max(_SHORTEST_SLEEP, seconds) if what == "sleep" else 0
                step.sleeps.append(Sleep(slot(future), seconds, is_timeout=what == "timeout"))
            case _:
                return False
        return True

    def _batch(
        self, future: int, tool: str, line: int, keywords: tuple[str, ...], rows: list[Any]
    ) -> Iterator[RawCall]:
        for number, row in zip(self._batches.open(future, len(rows)), rows, strict=True):
            split = len(row) - len(keywords)
            yield RawCall(number, tool, _line(line), row[:split], dict(zip(keywords, row[split:], strict=True)), True)


def _line(number: int) -> int | None:
    """The prelude gives 0 for a call whose line it does not know."""
    return number if number > 0 else None


def _fit(keywords: tuple[Any, ...], rows: list[Any]) -> bool:
    """Whether these make a batch. A row has one call's positional arguments, then a value for each keyword."""
    return (
        0 < len(rows) <= BATCH_SIZE
        and all(isinstance(keyword, str) for keyword in keywords)
        and all(isinstance(row, tuple) and len(row) >= len(keywords) for row in rows)
    )
