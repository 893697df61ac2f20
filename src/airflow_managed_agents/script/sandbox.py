"""
A worker process of Monty's, which checks scripts and runs them.

Monty's blocking API is several times cheaper per call than its async one, so it is used from a thread, with one hop
for each delivery.
"""

import asyncio
import json
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self, TypeVar

import pydantic_monty as monty

from airflow_managed_agents.script.batches import FEWEST_BATCHES
from airflow_managed_agents.script.errors import explained
from airflow_managed_agents.script.execution import Execution
from airflow_managed_agents.script.requests import Printer
from airflow_managed_agents.script.rewrite import FIRST_LINE, Program
from airflow_managed_agents.script.running_time import Watchdog
from airflow_managed_agents.script.steps import Moment, Raised, Step
from airflow_managed_agents.threads import SerialThread

T = TypeVar("T")

#: Monty's limit on wall time is this many times ours. It ends a spinning worker whose task was killed.
_LAST_RESORT = 10


class TypeFinding(NamedTuple):
    line: int
    rule: str
    message: str


class Visit(NamedTuple):
    """One step of a script that does not stay in its worker. It starts from ``inputs``, or else from ``parked``."""

    execution: Execution
    now: Moment
    room: int
    inputs: dict[str, Any] | None = None
    parked: bytes | None = None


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
        self.limits, self._thread, self._borrowed = limits, thread, pool
        self._max_sleep = math.inf if max_sleep is None else max_sleep
        self._pid: int | None = None
        self._busy = False
        self._sessions = ExitStack()
        self._printer, self._watchdog = Printer(), Watchdog()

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
        self._execution = Execution(program, seed, self.limits, self._printer, self._max_sleep)
        return await self._on_thread(self._start, self._execution, inputs, now, room)

    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step:
        """Give the script values and exceptions, by slot. After ``time.sleep`` there are none to give."""
        if not self._execution.give(results):
            return Step()
        return await self._on_thread(self._execution.go_on, self._session, now, room)

    async def host(self, visits: Sequence[Visit]) -> list[tuple[Step, bytes | None]]:
        """Run one step of each script. Return it, and what the script is parked in unless it has ended."""
        return await self._on_thread(lambda: list(map(self._host, visits)))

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
        self._watchdog.stop()
        self._check_in()
        if not self._borrowed:
            self._pool.__exit__(None, None, None)

    def _host(self, visit: Visit) -> tuple[Step, bytes | None]:
        execution, now, room, inputs, parked = visit
        if inputs is None:
            step = execution.go_on(self._session_for(execution), now, room, parked)
        else:
            step = self._start(execution, inputs, now, room)
        parked = execution.park(step)
        self._check_in()
        return step, parked

    def _start(self, execution: Execution, inputs: dict[str, Any], now: Moment, room: int) -> Step:
        return execution.start(self._session_for(execution), inputs, self.fewest_batches, now, room)

    def _session_for(self, execution: Execution) -> monty.MontySession:
        policy = {"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": execution.seed}}
        session = self._checkout(os_policy=policy, assert_message_annotations=False)
        self._watchdog.watch(self._pid, execution.time)
        return session

    def _check_in(self) -> None:
        self._pid = None
        self._watchdog.watch(None, None)
        with suppress(monty.MontyError):
            self._sessions.close()

    def _checkout(self, **options: Any) -> monty.MontySession:
        self._check_in()
        memory, seconds = self.limits.get("max_memory"), self.limits.get("max_duration_secs")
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
                raise explained(error, self.limits) from None
        return failing

    def _unparsable(self, program: Program) -> Raised | None:
        session = self._checkout()
        try:
            session.feed_run("None")  # In the prelude's place.
            session.feed_run(program.source.replace(FIRST_LINE, "raise SystemExit", 1))
        except monty.MontyError as error:
            return raised if (raised := explained(error, self.limits, program)).kind != "SystemExit" else None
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
