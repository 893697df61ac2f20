"""
Carries conversations from one script to the next.

The engine knows a conversation only within one script. Here the turns of each script that succeeds are kept as a
thread, and the next script's first turn goes on from there. A failed script's turns are no part of the thread,
since its correction makes them again.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from airflow_managed_agents.authoring.outcome import FinishedCall
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.local_tools import AgentTool
from airflow_managed_agents.workflow.replay import digest
from airflow_managed_agents.workflow.run import Run
from airflow_managed_agents.workflow.tools import Tool


@dataclass(frozen=True)
class Thread:
    """``prompts`` are the answered turns. ``last`` is the latest turn, made within ``scope``."""

    prompts: tuple[str, ...]
    last: FinishedCall
    scope: str

    @property
    def id(self) -> str:
        return digest(self.prompts, self.last.call, self.last.handle)


class Conversations:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._threads: dict[tuple[str, str], Thread] = {}

    def get(self, tool: str, name: str) -> Thread | None:
        return self._threads.get((tool, name))

    def extend(self, scope: str, calls: Iterable[FinishedCall]) -> None:
        for call in calls:
            if call.conversation is not None:
                before = self.get(call.tool, call.conversation)
                prompts = (*(before.prompts if before else ()), *([] if call.error else [call.arguments["prompt"]]))
                self._threads[call.tool, call.conversation] = Thread(prompts, call, scope)

    async def resume(self, thread: Thread, tool: Tool, call: AgentCall, charge: Callable[[], None]) -> None:
        """Give ``call`` a handle whose history is exactly the thread. ``charge`` pays for a turn that is sent again."""
        if isinstance(tool, AgentTool):  # Its handle is the history itself, which no later turn changes.
            call.handle = thread.last.handle
            return
        name = thread.last.conversation or ""
        history = self._run.history
        why = history.why_start_over(
            (thread.scope, tool.name, name), thread.last.call, tool.conversation_lifetime, time.time()
        )
        if history.remembered.get(_mark(thread)):
            why = "the agent's history may hold turns of a script that did not finish"
        if why is None:
            self._run.emit(ev.Remembered(name=_mark(thread), value=True))
            await self._run.commit()
            call.handle = thread.last.handle
            return
        text = f"The conversation {name!r} with {tool.name} starts over from its first turn: {why}."
        self._run.emit(ev.Notice(text=text, warning=True))
        handle = None
        for position, prompt in enumerate(thread.prompts):
            charge()
            # Such a run must not be announced, or a later try would collect its answer as this call's.
            call_id = digest(call.call_id, position).ljust(len(call.call_id), "0")
            turn = replace(call, call_id=call_id, handle=handle, durable=False, on_started=None)
            await tool.send({"prompt": prompt}, turn)
            handle = turn.handle
            self._run.budget.tokens += turn.input_tokens + turn.output_tokens
        call.handle = handle

    def untouched(self, thread: Thread) -> None:
        """Take note that the turn for which the thread was resumed never arrived."""
        self._run.emit(ev.Remembered(name=_mark(thread), value=False))


def _mark(thread: Thread) -> str:
    return f"continued/{thread.id}"
