"""One run of a script, driven by hand so that the host chooses what it is given and when. Its methods block."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import pydantic_monty as monty

from airflow_managed_agents.script.batches import BATCH_SIZE, in_portions
from airflow_managed_agents.script.errors import explained, out_of_time, settled
from airflow_managed_agents.script.requests import Printer, Requests
from airflow_managed_agents.script.result import read_ending
from airflow_managed_agents.script.rewrite import Program
from airflow_managed_agents.script.running_time import RunningTime
from airflow_managed_agents.script.steps import Moment, Raised, Step


class Execution:
    """:param max_sleep: The most seconds that its sleeps may add up to."""

    def __init__(
        self, program: Program, seed: str, limits: Mapping[str, float], printer: Printer, max_sleep: float = math.inf
    ) -> None:
        self._program, self.seed, self._limits, self._max_sleep = program, seed, limits, max_sleep
        self._printer, self._requests = printer, Requests(printer)
        self.time = RunningTime(limits.get("max_duration_secs", math.inf))
        self._undelivered: deque[dict[int, Any]] = deque()
        self._state: Any = None
        #: The futures that it waited for when it was parked.
        self._pending: Collection[int] = ()

    def start(self, session: monty.MontySession, inputs: dict[str, Any], batches: int, now: Moment, room: int) -> Step:
        """Run the script until it waits, ends, or has asked for more than ``room`` calls."""

        def feed() -> Any:
            program, given = self._program, {"seed": self.seed, "fewest_batches": batches, "batch_size": BATCH_SIZE}
            session.feed_run(program.prelude, inputs=program.given | {f"_wf_host_{n}": v for n, v in given.items()})
            return session.feed_start(program.source, inputs=inputs, print_callback=self._print)

        return self._advance(session, feed, now, room)

    def give(self, results: Mapping[int, Any]) -> bool:
        """Take values and exceptions by slot, without blocking. Return whether the script can now go on."""
        ended = self._requests.settle(results, lambda: self._state.pending_call_ids if self._state else self._pending)
        self._undelivered += in_portions(ended)
        return bool(ended or not results)

    def go_on(self, session: monty.MontySession, now: Moment, room: int, parked: bytes | None = None) -> Step:
        def resume() -> Any:
            state = self._state if parked is None else session.load_snapshot(parked, print_callback=self._print)
            return state.resume({"return_value": None}) if isinstance(state, monty.FunctionSnapshot) else state

        return self._advance(session, resume, now, room)

    def park(self, step: Step) -> bytes | None:
        """Let go of the session. Return what to go on from in another, unless ``step`` was the last."""
        state, self._state = self._state, None
        if step.done or step.raised:
            return None
        self._pending = getattr(state, "pending_call_ids", ())
        try:
            return bytes(state.dump())
        except monty.MontyError as error:
            step.raised = self._explain(error)
            return None

    def _print(self, _: str, text: str) -> None:
        self._printer.write(text)

    def _advance(self, session: monty.MontySession, resume: Callable[[], Any], now: Moment, room: int) -> Step:
        step, requests = Step(), self._requests
        try:
            state = resume()
            while step.blocked_for is None and not (step.raised or self.time.is_up) and len(step.calls) <= room:
                asked = len(step.calls)
                if (following := self._answer(state, step, now)) is None:
                    break
                state = following
                self.time.count_round_trip(len(step.calls) - asked)
                if requests.slept > self._max_sleep:
                    break
            self._state = state
            requests.end(step)
            if self._max_sleep < math.inf and isinstance(state, monty.FutureSnapshot):
                requests.slept += requests.waits.idle_for
            if isinstance(state, monty.MontyComplete):
                most_bytes = self._limits.get("max_memory", math.inf)
                step.done = read_ending(lambda code: self._evaluate(session, code), state.output, most_bytes)
            elif self.time.is_up:
                step.raised = out_of_time(self._limits)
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
        return state.resume({future: settled(result) for future, result in results.items()})

    def _evaluate(self, session: monty.MontySession, code: str) -> Any:
        try:
            return session.feed_run(code)
        except monty.MontyError as error:
            raise self._explain(error) from None

    def _explain(self, error: monty.MontyError) -> Raised:
        if isinstance(error, monty.MontyCrashedError) and self.time.is_up:
            return out_of_time(self._limits)
        return explained(error, self._limits, self._program)
