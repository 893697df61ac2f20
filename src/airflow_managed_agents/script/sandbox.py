"""
Drives Monty by hand, so that the host chooses what the script is given and when. Only this module uses Monty.

The script runs in a worker process. Monty's blocking API is several times cheaper per call than its async one,
so it is used from a thread, with one hop for each delivery.
"""

import asyncio
import json
import math
import os
import re
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self, TypeVar

import pydantic_monty as monty

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.script.batches import BATCH_SIZE, FEWEST_BATCHES, in_portions
from airflow_managed_agents.script.requests import Printer, Requests
from airflow_managed_agents.script.rewrite import FIRST_LINE, Program
from airflow_managed_agents.script.running_time import RunningTime
from airflow_managed_agents.script.steps import Moment, Raised, Step
from airflow_managed_agents.script.waits import Cancelled
from airflow_managed_agents.threads import SerialThread

T = TypeVar("T")

#: Monty's limit on wall time is this many times ours. It ends a spinning worker whose task was killed.
_LAST_RESORT = 10
_SCRIPT_FEED = "<python-input-1>"
#: The built-in exception that each of ours travels as. See ``runtime/errors.py``.
_CARRIERS = {AgentRejected: "IsADirectoryError", AgentFailed: "NotADirectoryError", Cancelled: "KeyboardInterrupt"}
_NAMES = {
    "IsADirectoryError": "AgentRejected",
    "NotADirectoryError": "AgentFailed",
    "KeyboardInterrupt": "CancelledError",
}
_CARRIED = re.compile(r"(?s)(.*)\0\d+\0(\w+)")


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
        self._max_sleep = math.inf if max_sleep is None else max_sleep
        self._pid: int | None = None
        self._busy = False
        self._sessions = ExitStack()
        self._state: Any = None
        self._printer, self._time = Printer(), RunningTime(None, 0)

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

    async def unparsable(self, program: Program) -> Raised | None:
        """Return why Monty's parser refuses the program, if it does. None of it is run."""
        return await self._on_thread(self._unparsable, program)

    async def type_check(self, source: str, stubs: str) -> list[TypeFinding]:
        """Check a script without running it."""
        return await self._on_thread(self._type_check, source, stubs)

    async def start(self, program: Program, inputs: dict[str, Any], seed: str, now: Moment, room: int) -> Step:
        """Run the script until it waits, ends, or has asked for more than ``room`` calls."""

        def feed() -> Any:
            session = self._checkout(
                os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": seed}},
                assert_message_annotations=False,
            )
            self._time = RunningTime(self._pid, self._limits.get("max_duration_secs", math.inf))
            given = {"seed": seed, "fewest_batches": self.fewest_batches, "batch_size": BATCH_SIZE}
            session.feed_run(program.prelude, inputs=program.given | {f"_wf_host_{n}": v for n, v in given.items()})
            return session.feed_start(
                program.source, inputs=inputs, print_callback=lambda _, text: self._printer.write(text)
            )

        self._program, self._requests = program, Requests(self._printer)
        self._undelivered: deque[dict[int, Any]] = deque()
        return await self._on_thread(self._advance, feed, now, room)

    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step:
        """Give the script values and exceptions, by slot. After ``time.sleep`` there are none to give."""
        ended = self._requests.settle(results, lambda: self._state.pending_call_ids)
        if results and not ended:
            return Step()

        def resume() -> Any:
            if isinstance(self._state, monty.FunctionSnapshot):
                return self._state.resume({"return_value": None})
            self._undelivered += in_portions(ended)
            return self._state

        return await self._on_thread(self._advance, resume, now, room)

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
        self._time.stop()
        with suppress(monty.MontyError):
            self._sessions.close()
        if not self._borrowed:
            self._pool.__exit__(None, None, None)

    def _checkout(self, **options: Any) -> monty.MontySession:
        self._pid = self._state = None
        self._time.stop()
        self._sessions.close()
        memory, seconds = self._limits.get("max_memory"), self._limits.get("max_duration_secs")
        limits: monty.ResourceLimits = {
            "max_memory": int(memory) if memory and not options.get("type_check") else None,
            "max_feed_duration_secs": seconds and max(seconds * _LAST_RESORT, 30),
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

    def _unparsable(self, program: Program) -> Raised | None:
        session, self._program = self._checkout(), program
        try:
            session.feed_run("None")  # In the prelude's place.
            session.feed_run(program.source.replace(FIRST_LINE, "raise SystemExit", 1))
        except monty.MontyError as error:
            return raised if (raised := self._explain(error)).kind != "SystemExit" else None
        return None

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
        step, requests = Step(), self._requests
        try:
            state = resume()
            while step.blocked_for is None and not (step.raised or self._time.is_up) and len(step.calls) <= room:
                asked = len(step.calls)
                if (following := self._answer(state, step, now)) is None:
                    break
                state = following
                self._time.count_round_trip(len(step.calls) - asked)
                if requests.slept > self._max_sleep:
                    break
            self._state = state
            requests.end(step)
            if self._max_sleep < math.inf and isinstance(state, monty.FutureSnapshot):
                requests.slept += requests.waits.idle_for
            if isinstance(state, monty.MontyComplete):
                step.done, step.result = True, state.output
            elif self._time.is_up:
                step.raised = self._out_of_time()
            elif requests.slept > self._max_sleep:
                step.raised = Raised("TimeoutError", f"the script's sleeps add up to over {self._max_sleep:g} s.")
        except monty.MontyError as error:
            step.raised = self._explain(error)
        step.output = self._printer.take()
        return step

    def _answer(self, state: Any, step: Step, now: Moment) -> Any:
        """Return the script's next state, or ``None`` if it cannot go on without the engine."""
        if isinstance(state, monty.FunctionSnapshot):
            if state.is_os_function:
                answer = self._requests.of_system(state.function_name, state.args, state.call_id, step, now)
            else:
                answer = self._requests.of_host(state.function_name, state.args, state.call_id, step)
            if step.blocked_for is not None or step.raised:
                return None
            return state.resume(answer) if answer else state.resume_not_handled()
        if isinstance(state, monty.NameLookupSnapshot):
            return state.resume()
        if isinstance(state, monty.FutureSnapshot) and self._undelivered:
            return self._resume(state, self._undelivered.popleft())
        if isinstance(state, monty.FutureSnapshot) and (ready := self._requests.waits.ready):
            self._requests.waits.ready = {}
            return self._resume(state, ready)
        return None

    def _resume(self, state: monty.FutureSnapshot, results: dict[int, Any]) -> Any:
        for future in results if self._program.has_tasks else ():
            self._requests.waits.close(future)
            self._requests.waits.ready.pop(future, None)
        return state.resume({future: _settled(result) for future, result in results.items()})

    def _out_of_time(self, lines: Sequence[int] = ()) -> Raised:
        return Raised(
            "TimeoutError",
            f"the script itself ran for more than {self._limits.get('max_duration_secs', 0):g} s, waiting "
            "and a busy machine excluded. Look for an endless loop, or raise resource_limits['max_duration_secs'].",
            lines,
        )

    def _explain(self, error: monty.MontyError) -> Raised:
        if isinstance(error, monty.MontyCrashedError) and (error.timed_out or self._time.is_up):
            return self._out_of_time()
        if isinstance(error, monty.MontyCrashedError):  # Its text is the worker's own, and may hold the host's paths.
            return Raised("RuntimeError", "the sandbox crashed. Look for very deep nesting or a very large value.")
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return Raised(type(error).__name__, str(error))
        frames = [frame for frame in error.traceback() if frame.filename == _SCRIPT_FEED]
        lines = (
            self._program.authors_lines([(f.line, f.column - 1, f.end_column - 1) for f in frames]) if frames else []
        )
        kind, _, message = error.display("type-msg").partition(": ")
        if kind == "TimeoutError" and "time limit exceeded" in message:
            return self._out_of_time(lines)
        if kind == "MemoryError":
            message += ". Keep less in variables, or raise resource_limits['max_memory']."
        if carried := _CARRIED.fullmatch(message):
            message, kind = carried.groups()
        return Raised(_NAMES.get(kind, kind), message, lines)


def _settled(result: Any) -> Any:
    if not isinstance(result, Exception):
        return {"return_value": result}
    carrier = next(name for kind, name in _CARRIERS.items() if isinstance(result, kind))
    return {"exc_type": carrier, "message": str(result)}
