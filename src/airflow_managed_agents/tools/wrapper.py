"""A tool that passes everything on to another, for a subclass to change one part."""

from typing import Any

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.tools.base import CallArguments, Tool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Failure
from airflow_managed_agents.toolsets.sessions import Session


class ToolWrapper(Tool):
    def __init__(self, inner: Tool) -> None:
        # It starts with the inner tool's name, mode, limits and origin, two of which a class may hold.
        vars(self).update(vars(inner), signature=inner.signature, holds_conversations=inner.holds_conversations)
        self.inner = inner

    @property
    def conversation_lifetime(self) -> float | None:
        return self.inner.conversation_lifetime

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        return self.inner.bind(args, kwargs)

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        return await self.inner.send(arguments, call)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        return self.inner.classify(error, call)

    def why_a_key(self, *, in_table: bool) -> str | None:
        return self.inner.why_a_key(in_table=in_table)

    def prepare(self) -> None:
        self.inner.prepare()

    def stand_in(self, call: AgentCall) -> str | None:
        return self.inner.stand_in(call)

    def can_leave(self, call: AgentCall) -> bool:
        return self.inner.can_leave(call)

    def session(self, session_id: str) -> Session | None:
        return self.inner.session(session_id)

    def result_of(self, ending: ev.CallAnswered | ev.CallFailed) -> Any:
        return self.inner.result_of(ending)
