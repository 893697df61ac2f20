"""
Drives Monty by hand, so that the host chooses what the script is given and when. Only this module uses Monty.

The script runs in a worker process. Monty's blocking API is several times cheaper per call than its async one,
so it is used from a thread, with one hop for each delivery.
"""

import asyncio
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self, TypeVar

import pydantic_monty as monty

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.script.batches import BATCH_SIZE, FEWEST_BATCHES, Batches, slot
from airflow_managed_agents.script.rewrite import ASK, ASK_BATCH, STAND_INS, Program
from airflow_managed_agents.threads import SerialThread

T = TypeVar("T")

MAX_PRINTED_BYTES = 2**20
_SHORTEST_ROUND_TRIP = 100e-6
_SCRIPT_FEED = "<python-input-1>"
# A shorter sleep counts as this long. Otherwise a loop of `sleep(0)` would never reach ``max_sleep``.
_SHORTEST_SLEEP = 0.02
# The timeout of `asyncio.wait` comes as a sleep too. Only the source at its position tells them apart.
_SLEEP_CALL = re.compile(rb"[\w.]*sleep\s*\(")


class RawCall(NamedTuple):
    """A call as the script made it, before any check. Its result is given by ``slot``."""

    slot: int
    tool: str
    line: int | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Sleep(NamedTuple):
    slot: int
    seconds: float
    #: It is the limit on a wait, not a sleep that the script wrote.
    is_timeout: bool = False


class Moment(NamedTuple):
    """What the script's clocks show."""

    wall: float
    monotonic: float


class Raised(Exception):
    """An exception left the script. ``lines`` is its traceback, outermost first."""

    def __init__(self, kind: str, message: str, lines: Sequence[int] = ()) -> None:
        super().__init__(f"{kind}: {message}" if message else kind)
        self.kind, self.message, self.lines = kind, message, lines


@dataclass
class Step:
    """What the script did between two deliveries."""

    calls: list[RawCall] = field(default_factory=list)
    sleeps: list[Sleep] = field(default_factory=list)
    #: The script stands in ``time.sleep`` for this long, and can be given nothing else meanwhile.
    blocked_for: float | None = None
    printed: str = ""
    read_wall_clock: bool = False
    raised: Raised | None = None
    done: bool = False
    result: Any = None


class TypeFinding(NamedTuple):
    line: int
    rule: str
    message: str


class Sandbox:
    """
    One worker process, as an async context manager. Leaving it ends the process, even a spinning one.

    :param max_sleep: The most seconds that a script's sleeps may add up to.
    :param pool: Workers to borrow from, in place of a process of its own. They are their owner's to end.
    """

    fewest_batches = FEWEST_BATCHES

    def __init__(
        self,
        limits: Mapping[str, float],
        thread: SerialThread,
        max_sleep: float | None = None,
        pool: monty.Monty | None = None,
    ) -> None:
        self._limits, self._thread, self._borrowed = limits, thread, pool
        self._max_sleep = float("inf") if max_sleep is None else max_sleep
        self._pid: int | None = None
        self._busy = False
        self._sessions = ExitStack()
        self._state: Any = None
        self._batches = Batches()
        self._seconds = self._slept = 0.0
        self._printed: list[str] = []
        self._room = MAX_PRINTED_BYTES

    async def __aenter__(self) -> Self:
        self._pool = self._borrowed or monty.Monty(min_processes=0, max_processes=1).__enter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._busy and self._pid and not self._borrowed:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        # Waiting matters: the interpreter aborts if it exits while a thread is inside Monty.
        closing = asyncio.ensure_future(self._thread.run(self._close))
        closing.add_done_callback(lambda _: self._thread.close())
        await asyncio.shield(closing)

    async def failing(self, snippets: Sequence[str]) -> set[str]:
        """Return the snippets that the sandbox cannot run."""
        return await self._on_thread(self._failing, snippets)

    async def type_check(self, source: str, stubs: str) -> list[TypeFinding]:
        """Check a script without running it."""
        return await self._on_thread(self._type_check, source, stubs)

    async def start(self, program: Program, inputs: dict[str, Any], seed: str, now: Moment, room: int) -> Step:
        """Run the script until it waits, ends, or has asked for more than ``room`` calls."""

        def feed() -> Any:
            session = self._checkout(
                os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": seed}}
            )
            bounds = {"_wf_fewest": self.fewest_batches, "_wf_most": BATCH_SIZE}
            session.feed_run(program.prelude, inputs=program.given | bounds)
            return session.feed_start(program.source, inputs=inputs, print_callback=self._print)

        self._batches, self._seconds, self._slept, self._source = Batches(), 0.0, 0.0, program.source.encode()
        return await self._on_thread(self._advance, feed, now, room)

    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step:
        """Give the script values and exceptions, by slot. After ``time.sleep`` there are none to give."""
        ended = self._batches.settle(results)
        if results and not ended:
            return Step()

        def resume() -> Any:
            if isinstance(self._state, monty.FunctionSnapshot):
                return self._state.resume({"return_value": None})
            return self._state.resume({future: _settled(result) for future, result in ended.items()})

        return await self._on_thread(self._advance, resume, now, room)

    def pending(self) -> list[int]:
        """The slots that the script still waits on. A batch is listed by its first."""
        return list(map(slot, self._state.pending_call_ids))

    async def evaluate(self, code: str) -> Any:
        """Run a snippet among the finished script's variables."""

        def run() -> Any:
            try:
                return self._session.feed_run(code)
            except monty.MontyError as error:
                raise self._explain(error) from None

        return await self._on_thread(run)

    async def _on_thread(self, function: Callable[..., T], *args: Any) -> T:
        self._busy = True  # If the wait is cancelled this stays set, and leaving then kills the worker.
        try:
            result = await self._thread.run(function, *args)
        except Exception:
            self._busy = False
            raise
        self._busy = False
        return result

    def _close(self) -> None:
        self._state = None
        with suppress(monty.MontyError):
            self._sessions.close()
        if not self._borrowed:
            self._pool.__exit__(None, None, None)

    def _checkout(self, **options: Any) -> monty.MontySession:
        self._pid = self._state = None
        self._sessions.close()
        memory = self._limits.get("max_memory")
        limits: monty.ResourceLimits = {
            "max_memory": int(memory) if memory and not options.get("type_check") else None,
            "max_feed_duration_secs": self._limits.get("max_duration_secs"),
            "max_suspensions": 2**62,
        }
        self._session = self._sessions.enter_context(self._pool.checkout(limits=limits, **options))
        self._pid = self._session.worker_pid
        return self._session

    def _failing(self, snippets: Sequence[str]) -> set[str]:
        session, failing = self._checkout(), set()
        for snippet in snippets:
            try:
                session.feed_run(snippet)
            except (monty.MontyRuntimeError, monty.MontySyntaxError):
                failing.add(snippet)
            except monty.MontyError as error:
                raise self._explain(error) from None
        return failing

    def _type_check(self, source: str, stubs: str) -> list[TypeFinding]:
        # The checker knows the first line's function, but running it fails, so the script never starts.
        stubs += "\ndef _wf_stop() -> None: ...\n"
        session = self._checkout(type_check=True, type_check_format="json", type_check_stubs=stubs)
        try:
            session.feed_run(f"_wf_stop()\n{source}")
        except monty.MontyTypingError as error:
            with suppress(ValueError):  # Monty cuts a very long report short.
                found = json.loads(error.display())
                return [TypeFinding(f["location"]["row"] - 1, f["code"], f["message"]) for f in found]
            return [TypeFinding(1, "too-many", "the script has too many type errors to list")]
        except monty.MontyError:
            pass
        return []

    def _advance(self, resume: Callable[[], Any], now: Moment, room: int) -> Step:
        step = Step()
        limit = self._limits.get("max_duration_secs", float("inf"))
        try:
            state = resume()
            while isinstance(state, monty.FunctionSnapshot | monty.NameLookupSnapshot):
                if step.blocked_for is not None or len(step.calls) > room or self._seconds > limit:
                    break
                asked, began = len(step.calls), time.monotonic()
                state = self._answer(state, step, now)
                # Monty's own clock leaves out round trips to the host, and a loop that reads the time or sleeps is
                # mostly those. Calls are not counted: max_calls bounds them, and a busy worker makes them slow.
                if len(step.calls) == asked:
                    self._seconds += max(time.monotonic() - began, _SHORTEST_ROUND_TRIP)
                if self._slept > self._max_sleep:
                    step.raised = Raised("TimeoutError", f"the script's sleeps add up to over {self._max_sleep:g} s.")
                    break
            self._state = state
            if isinstance(state, monty.MontyComplete):
                step.done, step.result = True, state.output
            elif self._seconds > limit:
                step.raised = self._out_of_time()
        except monty.MontyError as error:
            step.raised = self._explain(error)
        step.printed = "".join(self._printed)
        self._printed.clear()
        return step

    def _answer(self, state: monty.FunctionSnapshot | monty.NameLookupSnapshot, step: Step, now: Moment) -> Any:
        if isinstance(state, monty.NameLookupSnapshot):
            return state.resume()
        name, args = state.function_name, state.args
        if not state.is_os_function:
            # A script can call these functions itself, with anything.
            if name == ASK and tuple(map(type, args)) == (str, int, tuple, dict):
                step.calls.append(RawCall(slot(state.call_id), args[0], _line(args[1]), args[2], args[3]))
            elif name == ASK_BATCH and tuple(map(type, args)) == (str, int, tuple, list) and _fit(args[2], args[3]):
                step.calls += self._batch(state.call_id, *args)
            else:
                return state.resume({"exc_type": "NameError", "message": f"name {name!r} is not defined"})
            return state.resume({"future": ...})
        if name in ("asyncio.sleep", "time.sleep"):
            self._slept += max(_SHORTEST_SLEEP, args[0])
        match name:
            case "asyncio.sleep":
                written = _SLEEP_CALL.match(self._source, state.position.start)
                step.sleeps.append(Sleep(slot(state.call_id), args[0], is_timeout=not written))
                return state.resume({"future": ...})
            case "time.sleep":
                step.blocked_for = args[0]
                return state
            case "time.time" if args and args[0].startswith(("time.monotonic", "time.perf_counter")):
                return state.resume({"return_value": now.monotonic})
        step.read_wall_clock |= name in ("time.time", "date.today", "datetime.now")
        match name:
            case "time.time":
                return state.resume({"return_value": now.wall})
            case "date.today":
                return state.resume({"return_value": datetime.fromtimestamp(now.wall, UTC).date()})
            case "datetime.now":
                moment, zone = datetime.fromtimestamp(now.wall, UTC), args[0] if args else None
                return state.resume({"return_value": moment.astimezone(zone) if zone else moment.replace(tzinfo=None)})
        return state.resume_not_handled()

    def _batch(
        self, future: int, tool: str, line: int, keywords: tuple[str, ...], rows: list[Any]
    ) -> Iterator[RawCall]:
        for number, row in zip(self._batches.open(future, len(rows)), rows, strict=True):
            split = len(row) - len(keywords)
            yield RawCall(number, tool, _line(line), row[:split], dict(zip(keywords, row[split:], strict=True)))

    def _print(self, stream: str, text: str) -> None:
        if self._room < 0:
            return
        data = text.encode()
        self._printed.append(data[: self._room].decode(errors="ignore"))
        self._room -= len(data)
        if self._room < 0:
            self._printed.append("\n[The script printed more than the limit of 1 MB. The rest is left out.]\n")

    def _out_of_time(self, lines: Sequence[int] = ()) -> Raised:
        return Raised(
            "TimeoutError",
            f"the script itself ran for more than {self._limits.get('max_duration_secs', 0):g} s, waiting "
            "excluded. Look for an endless loop, or raise resource_limits['max_duration_secs'].",
            lines,
        )

    def _explain(self, error: monty.MontyError) -> Raised:
        if isinstance(error, monty.MontyCrashedError) and error.timed_out:
            return self._out_of_time()
        if isinstance(error, monty.MontyCrashedError):  # Its text is the worker's own, and may hold the host's paths.
            return Raised("RuntimeError", "the sandbox crashed. Look for very deep nesting or a very large value.")
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return Raised(type(error).__name__, str(error))
        lines = [frame.line for frame in error.traceback() if frame.filename == _SCRIPT_FEED]
        kind, _, message = error.display("type-msg").partition(": ")
        if kind == "TimeoutError" and "time limit exceeded" in message:
            return self._out_of_time(lines)
        if kind == "MemoryError":
            message += ". Keep less in variables, or raise resource_limits['max_memory']."
        for name, stand_in in STAND_INS.items():
            kind, message = (text.replace(stand_in.__name__, name) for text in (kind, message))
        return Raised(kind, message, lines)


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


def _settled(result: Any) -> Any:
    if isinstance(result, AgentRejected | AgentFailed):
        name = "AgentRejected" if isinstance(result, AgentRejected) else "AgentFailed"
        return {"exc_type": STAND_INS[name].__name__, "message": str(result)}
    return {"return_value": result}
