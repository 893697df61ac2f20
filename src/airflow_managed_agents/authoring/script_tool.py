"""A run's tool, as one script of a model has it."""

from typing import TYPE_CHECKING, Any

from airflow_managed_agents.authoring.conversations import Thread
from airflow_managed_agents.authoring.scrub import reason_alone, scrubbed
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.local_tools import FunctionTool
from airflow_managed_agents.workflow.tools import Request, Tool

if TYPE_CHECKING:
    from airflow_managed_agents.authoring.job import Job

#: Beside a turn's prompt: the thread that it continues, which makes the earlier turns part of its identity.
AFTER = "_wf_after"


class ScriptTool:
    """Stands in for a :class:`Tool`. It equals every other stand-in for that tool, so they share its queue and caps."""

    def __init__(self, tool: Tool, job: "Job") -> None:
        self._tool, self._job = tool, job
        self._threads: dict[str, Thread] = {}
        self._logged: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScriptTool) and other._tool is self._tool

    def __hash__(self) -> int:
        return hash(self._tool)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        job, request = self._job, self._tool.bind(args, kwargs)
        if done := job.session.corrections.repeated_action(self.name, request, job.lineage.scope):
            raise ValueError(f"a script that failed has already done this, as {done.shown(100)}. Leave the call out")
        if request.conversation is not None:
            if job.background:
                raise ValueError("a script in the background cannot take turns of a conversation. Run it in front")
            if thread := job.session.conversations.get(self.name, request.conversation):
                self._threads[thread.id] = thread
                request.arguments[AFTER] = thread.id
        return request

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        thread = self._threads.get(arguments.get(AFTER, "")) if call.in_conversation else None
        if thread is None or call.handle is not None or call.run_id is not None:
            return await self._tool.send(arguments, call)
        conversations = self._job.session.conversations
        await conversations.resume(thread, self._tool, call, lambda: self._job.charge(self._tool))
        on_its_handle = call.handle == thread.last.handle
        try:
            return await self._tool.send(arguments, call)
        except Exception as error:
            if on_its_handle and not call.run_id and self._tool.classify(error, call).reached is Reached.NO:
                conversations.untouched(thread)
            raise

    def result_of(self, ending: ev.CallAnswered | ev.CallFailed) -> Any:
        result = self._tool.result_of(ending)
        if not isinstance(result, AgentRejected | AgentFailed):
            return result
        # A function tool's ToolFailed is written for a model.
        if isinstance(result, AgentFailed) and not isinstance(self._tool, FunctionTool):
            return AgentFailed(reason_alone(str(result)), reached=result.reached)
        text = scrubbed(str(result), ending.request_id)
        # The log has a failed call's own text, but of an answer that does not fit, only what is returned here.
        if isinstance(ending, ev.CallAnswered) and text != str(result) and str(result) not in self._logged:
            self._logged.add(str(result))
            self._job.session.run.emit(ev.Notice(text=f"{self.name}: {mask_secrets(str(result))}", warning=True))
        return type(result)(text, reached=result.reached)
