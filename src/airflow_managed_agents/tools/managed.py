"""A managed agent as a tool."""

import copy
from dataclasses import replace
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.tools.prompt import PromptTool
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.common_ai import ref_of
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type
from airflow_managed_agents.toolsets.remote import Recipe, can_reattach, recipe_of
from airflow_managed_agents.toolsets.sessions import Session
from airflow_managed_agents.values import to_plain, well_formed


class ManagedTool(PromptTool):
    def __init__(self, entry: WorkflowTool, toolset: BaseManagedAgentToolset) -> None:
        ref = ref_of(toolset)
        super().__init__(
            entry,
            name=toolset.tool_name,
            description=toolset.description,
            platform=ref.platform,
            agent=f"{ref.name}@{ref.version}" if ref.version else ref.name,
        )
        self._toolset, self._caller = toolset, Caller(toolset, replayable=self.mode == "replayable")
        if toolset.takes_files:
            unable = [ref_of(other).name for other in toolset.fallback if not other.takes_files]
            self.why_no_files = f"its fallback {unable[0]} has no place for files" if unable else None
        self.shared = toolset.shared if entry.shared is None else entry.shared
        self.holds_conversations, self.user = toolset.holds_conversations, toolset._user_for_cache()
        self.max_concurrency, self.timeout = toolset.max_concurrency, toolset.timeout
        self.output_schema = self._caller.output.schema if self._caller.output else None
        self.returns = self.TEXT if self.output_schema is None else self.output_schema

    @property
    def conversation_lifetime(self) -> float | None:
        return self._toolset.conversation_lifetime  # It may be known only once the connection has been read.

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> str:
        call.data, call.files = copy.deepcopy(arguments.get("data")), tuple(arguments.get("files", ()))
        return await self._caller.send(arguments["prompt"], call)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        own = isinstance(error, AgentRejected | AgentFailed)
        failure = classify_by_type(error) if own else self._caller.member(call).classify(error)
        if call.own_failure and call.own_failure.throttled:  # The agent would take the call at a slower pace.
            return replace(failure, throttled=True, retry_after=call.own_failure.retry_after)
        return failure

    def prepare(self) -> None:
        for toolset in (self._toolset, *self._toolset.fallback):
            try:
                toolset.prepare()
            except Exception as error:
                if not toolset.classify(error).is_outage:  # An outage may pass, or not matter to a replay.
                    raise

    def stand_in(self, call: AgentCall) -> str | None:
        return ref_of(self._caller.member(call)).name if call.served_by else None

    def recipes(self) -> list[Recipe | None]:
        return [recipe_of(toolset) for toolset in (self._toolset, *self._toolset.fallback)]

    def can_leave(self, call: AgentCall) -> bool:
        return call.run_id is not None and call.detachable and can_reattach(self._caller.member(call))

    def session(self, session_id: str) -> Session:
        return self._caller.session(0, session_id)

    def read(self, answer: Any, parts: dict[str, Any]) -> Any:
        if self._caller.output is None:
            return well_formed(answer)
        return to_plain(self._caller.output.read(well_formed(parts.get("last_message", answer))), "The answer")
