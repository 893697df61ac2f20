"""A run's tool, as one script of a model has it."""

from dataclasses import replace
from typing import Any

from airflow_managed_agents.authoring.budget import ScriptBudget
from airflow_managed_agents.authoring.corrections import Corrections, Lineage
from airflow_managed_agents.authoring.scrub import reason_alone, scrubbed
from airflow_managed_agents.authoring.transcripts import Transcript, Transcripts
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import Quoting, composed
from airflow_managed_agents.tools.base import CallArguments, Tool
from airflow_managed_agents.tools.function import FunctionTool
from airflow_managed_agents.tools.prompt import PromptTool
from airflow_managed_agents.tools.wrapper import ToolWrapper
from airflow_managed_agents.toolsets.call import AgentCall

#: Among a call's arguments, to be part of its identity: the transcript that a turn continues, or how often a question
#: has been answered.
_AFTER = "_wf_after"
#: A model's script could set a payload's fields, have the vendor fetch any address, or read the host's ids.
_BARRED = frozenset({"data", "files", "details"})


def own_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as the script gave them."""
    return {name: value for name, value in arguments.items() if name != _AFTER}


class ScriptTool(ToolWrapper):
    """Refuses a repeated action, carries conversations on, and keeps the host's details out of failures."""

    shows_secrets = False

    def __init__(
        self,
        inner: Tool,
        lineage: Lineage,
        turn: int,
        background: bool,
        corrections: Corrections,
        transcripts: Transcripts,
        budget: ScriptBudget,
        bus: Bus,
    ) -> None:
        super().__init__(inner)
        self._lineage, self._turn, self._background, self._corrections = lineage, turn, background, corrections
        self._transcripts, self._budget, self._bus = transcripts, budget, bus
        self._continued: dict[str, Transcript] = {}
        self._logged: set[str] = set()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        if isinstance(self.origin, PromptTool) and (barred := _BARRED.intersection(kwargs)):
            raise TypeError(f"there is no {min(barred)}=. Say it all in the prompt")
        given = self.inner.bind(args, kwargs)
        if done := self._corrections.repeated_action(self.name, given, self._lineage.scope):
            raise ValueError(f"a script that failed has already done this, as {done.shown(100)}. Leave the call out")
        if done := self._corrections.rival_action(self.name, given, self._lineage, self._turn):
            raise ValueError(
                f"a script that failed has already done {done.shown(100)}. If this is another action, give it a key"
            )
        if given.conversation is not None:
            if self._background:
                raise ValueError("a script in the background cannot take turns of a conversation. Run it in front")
            if transcript := self._transcripts.get(self.name, given.conversation):
                self._continued[transcript.id] = transcript
                given.values[_AFTER] = transcript.id
        elif times := self._lineage.times_answered(self.name, given):
            given.values[_AFTER] = times
        return given

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        transcript = self._continued.get(arguments.get(_AFTER, "")) if call.in_conversation else None
        arguments = own_arguments(arguments)
        if transcript is None or call.handle is not None or call.run_id is not None:
            return await self.inner.send(arguments, call)
        await self._transcripts.resume(transcript, self.inner, call, self._budget.take)
        on_its_handle = call.handle == transcript.last.handle
        try:
            return await self.inner.send(arguments, call)
        except Exception as error:
            if on_its_handle and not call.run_id and self.classify(error, call).reached is Reached.NO:
                self._transcripts.untouched(transcript)
            raise

    def result_of(self, ending: ev.CallAnswered | ev.CallFailed) -> Any:
        if isinstance(ending, ev.CallAnswered):  # A person's settlement is stored as they gave it.
            ending = replace(ending, answer=masked(ending.answer), parts=masked(ending.parts), masked=False)
        result = self.inner.result_of(ending)
        if not isinstance(result, AgentRejected | AgentFailed):
            return result
        # A function tool's failure is worded for a model to read. An agent's may be a stack trace.
        if isinstance(result, AgentFailed) and not isinstance(self.inner, FunctionTool):
            return AgentFailed(reason_alone(str(result)), reached=result.reached)
        text = scrubbed(str(result), ending.request_id)
        # A failed call is logged in its own words, but a misfit only in those returned here. So log what is cut.
        if isinstance(ending, ev.CallAnswered) and text != str(result) and str(result) not in self._logged:
            self._logged.add(str(result))
            self._bus.tell(composed(f"{self.name}: ", Quoting(str(result))), warning=True)
        return type(result)(text, reached=result.reached)
