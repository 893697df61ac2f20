"""
Carries conversations from one script to the next.

The engine knows a conversation only within one script. Here the turns of each script that succeeds are kept as a
transcript, and the next script's first turn goes on from there. A failed script's turns are no part of it,
since its correction makes them again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from airflow_managed_agents.authoring.report import CallSummary
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.text import composed, quoted
from airflow_managed_agents.tools.agent import AgentTool
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.parts import Parts


@dataclass(frozen=True)
class Transcript:
    """``prompts`` are the answered turns. ``last`` is the latest turn, made within ``scope``."""

    prompts: tuple[str, ...]
    last: CallSummary
    scope: str

    @property
    def id(self) -> str:
        return digest(self.prompts, self.last.identity, self.last.handle)


class Transcripts:
    def __init__(self, run: Scope) -> None:
        self._bus, self._budget = run.bus, run.budget
        self._transcripts: dict[tuple[str, str], Transcript] = {}

    def get(self, tool: str, name: str) -> Transcript | None:
        return self._transcripts.get((tool, name))

    def extend(self, scope: str, calls: Iterable[CallSummary]) -> None:
        for call in calls:
            if call.conversation is not None:
                before = self.get(call.tool, call.conversation)
                prompts = (*(before.prompts if before else ()), *([] if call.error else [call.arguments["prompt"]]))
                self._transcripts[call.tool, call.conversation] = Transcript(prompts, call, scope)

    async def resume(self, transcript: Transcript, tool: Tool, call: AgentCall, charge: Callable[[Tool], None]) -> None:
        """Give ``call`` a handle whose history is exactly the transcript. ``charge`` pays for turns sent again."""
        if isinstance(tool, AgentTool):  # Its handle is the history itself, which no later turn changes.
            call.handle = transcript.last.handle
            return
        name, history = transcript.last.conversation or "", self._bus.history
        conversation, last = (transcript.scope, tool.name, name), transcript.last.identity
        why_not = partial(history.conversations.why_start_over, conversation, last, tool.conversation_lifetime)
        why = why_not(self._bus.now())
        if history.remembered.get(_mark(transcript)):
            why = "the agent's history may hold turns of a script that did not finish"
        if transcript.last.error and transcript.last.handle is None and transcript.prompts:
            why = "one of its turns failed when it was sent again"
        if why is None:
            self._bus.emit(ev.Remembered(name=_mark(transcript), value=True))
            await self._bus.commit()
            why = why_not(self._bus.now())  # The session has aged meanwhile.
        if why is None:
            call.handle = transcript.last.handle
            return
        text = composed(
            "The conversation ", quoted(repr(name)), f" with {tool.name} starts over from its first turn: {why}."
        )
        self._bus.tell(text, warning=True)
        handle = None
        for position, prompt in enumerate(transcript.prompts):
            charge(tool)
            # Such a run must not be announced, or a later try would collect its answer as this call's.
            call_id = digest(call.call_id, position).ljust(len(call.call_id), "0")
            turn = replace(call, call_id=call_id, handle=handle, parts=Parts(), durable=False, on_started=None)
            began = self._bus.now()
            try:
                await tool.send({"prompt": prompt}, turn)
            finally:
                call.used = turn.used
            repeated = ev.TurnRepeated(tool=tool.name, seconds=round(self._bus.now() - began, 4))
            repeated.input_tokens, repeated.output_tokens = turn.input_tokens, turn.output_tokens
            self._bus.emit(repeated)
            handle = turn.handle
            self._budget.tokens += turn.input_tokens + turn.output_tokens
        call.handle = handle

    def untouched(self, transcript: Transcript) -> None:
        """Take note that the turn for which the transcript was resumed never arrived."""
        self._bus.emit(ev.Remembered(name=_mark(transcript), value=False))


def _mark(transcript: Transcript) -> str:
    return f"continued/{transcript.id}"
