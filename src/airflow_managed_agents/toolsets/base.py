"""The contract that every managed agent meets."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_ai import RunContext
from pydantic_ai.toolsets import ToolsetTool

from airflow_managed_agents.exceptions import RunLost, TerminalAgentError
from airflow_managed_agents.memories import Cache, Ledger, check_memories
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus, current_call
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.common_ai import AgentToolset
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type
from airflow_managed_agents.toolsets.rates import RateLimit, read_rate

__all__ = ["BaseManagedAgentToolset"]


class BaseManagedAgentToolset(AgentToolset):
    """
    One vendor-hosted agent as one tool, for a workflow, ``AgentOperator`` or any pydantic-ai ``Agent``.

    A subclass needs :attr:`agent_ref` and either ``async invoke(prompt)`` or a blocking
    ``invoke_sync(prompt)``, which returns the answer. It raises ``ModelRetry`` when another prompt might
    pass and ``ManagedAgentInvocationError`` when no retry can help. Anything else is transient.

    :param tool_name: The tool's name, and the function's name in a script.
    :param description: What the agent knows or does.
    :param timeout: Seconds for one whole call. ``None`` takes the subclass's ``default_timeout``.
    :param replayable: With ``durable=True``, a retry uses the stored answer and does not pay again.
    :param at_most_once: Like ``replayable``, and a call whose outcome is unknown is not sent again until a
        person settles it. Needs ``durable=True``.
    :param output_type: A type that pydantic validates. The answer is read as JSON and returned as plain
        data; a mismatch is a rejection.
    :param send_schema: Whether to append the ``output_type``'s JSON schema to each prompt.
    :param max_concurrency: The most calls to this agent that a workflow has in flight.
    :param rate_limit: The most requests that one workflow run sends it: ``"5/s"``, ``"50/min"`` or ``"1000/h"``.
    :param cache: Keeps a replayable agent's answers for other tasks and runs. Only a workflow uses it.
    :param ledger: Has an at-most-once agent get each ``key`` at most once, over all tasks and runs.
    :param shared: All calls in a workflow run are turns of one conversation.
    :param fallback: Toolsets to try, in order, when this agent is down.
    :param max_retries: How often a calling model may rephrase.
    """

    at_most_once: bool = False
    _rate_limit: RateLimit | None = None
    _shared_memory: Cache | Ledger | None = None
    fallback: tuple["BaseManagedAgentToolset", ...] = ()
    #: Used when ``timeout`` is ``None``.
    default_timeout: ClassVar[float | None] = None
    #: Whether ``invoke`` continues a conversation from ``current_call.handle``.
    holds_conversations: bool = False
    #: The idle seconds after which the vendor may have forgotten a conversation.
    conversation_lifetime: float | None = None
    #: The seconds after which the vendor may have forgotten a finished run. A deferred task is woken well before.
    run_lifetime: float | None = None
    #: Whether ``invoke`` sends ``current_call.data`` itself. If not, it is appended to the prompt.
    takes_data: bool = False
    #: Whether ``invoke`` passes on ``current_call.files``. If not, a call that has any is refused.
    takes_files: bool = False
    #: Whether a ``current_call.session`` is stopped once it has served. ``None`` says so for a replayable agent.
    end_sessions: bool | None = None
    #: The attributes that an operator renders with Jinja, on a copy.
    agent_template_fields: Sequence[str] = ()
    #: Whether ``reattach`` answers only for a run that the vendor calls completed, so that no ``poll`` need confirm it.
    _confirms_completion: ClassVar[bool] = False

    def __init__(
        self,
        *,
        tool_name: str,
        description: str,
        timeout: float | None = None,
        replayable: bool | None = None,
        at_most_once: bool | None = None,
        output_type: Any = None,
        send_schema: bool = True,
        max_concurrency: int | None = None,
        rate_limit: str | None = None,
        cache: Cache | None = None,
        ledger: Ledger | None = None,
        shared: bool = False,
        fallback: Sequence["BaseManagedAgentToolset"] = (),
        max_retries: int = 1,
    ) -> None:
        cls = type(self)
        if cls.invoke is BaseManagedAgentToolset.invoke and cls.invoke_sync is AgentToolset.invoke_sync:
            raise TypeError(f"{cls.__name__} must implement async invoke() or a blocking invoke_sync().")
        super().__init__(
            tool_name=tool_name,
            description=description,
            timeout=self.default_timeout if timeout is None else timeout,
            max_retries=max_retries,
        )
        if not (description or "").strip():
            raise ValueError(f"description is required: say what the agent behind {tool_name!r} does.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if max_concurrency is not None and not (isinstance(max_concurrency, int) and max_concurrency > 0):
            raise ValueError(f"max_concurrency must be a positive integer, not {max_concurrency!r}.")
        if not isinstance(fallback, Sequence) or not all(
            isinstance(other, BaseManagedAgentToolset) and not other.fallback for other in fallback
        ):
            raise ValueError("fallback must be a list of managed-agent toolsets that have no fallback.")
        if replayable is not None:
            self.replayable = replayable
        if at_most_once is not None:
            self.at_most_once = at_most_once
        if self.replayable and self.at_most_once:
            raise ValueError(
                f"{tool_name!r} cannot be both replayable and at_most_once. Use at_most_once for an agent "
                "that changes things, and replayable for one that only reads."
            )
        if not self.at_most_once and any(other.at_most_once for other in fallback):
            raise ValueError(f"A fallback of {tool_name!r} is at_most_once, so {tool_name!r} must be too.")
        if shared and self.at_most_once:
            raise ValueError(f"{tool_name!r} cannot be shared: an at_most_once agent holds no conversation.")
        check_memories(repr(tool_name), cache, ledger, replayable=self.replayable, at_most_once=self.at_most_once)
        if any(other._shared_memory for other in fallback):
            raise ValueError(f"A fallback's own cache or ledger would not be used. Give it to {tool_name!r} instead.")
        self._shared_memory = cache or ledger
        self.output_type = output_type
        self.send_schema = send_schema
        self.max_concurrency = max_concurrency
        self._rate_limit = read_rate(rate_limit)
        self.shared = shared
        self.fallback = tuple(fallback)
        self._output = None if output_type is None else OutputType(output_type)
        if fallback:
            self.agent_template_fields = (*self.agent_template_fields, "_fallback_fields")

    def __repr__(self) -> str:
        # Airflow stores this for a mapped task, and an address in it would make a new Dag version at every parse.
        return f"{type(self).__name__}(tool_name={self.tool_name!r})"

    # What a subclass provides.

    @property
    @abstractmethod
    def agent_ref(self) -> Any:
        """
        A mapping with ``platform`` and ``name``, or a ``ManagedAgentRef``. It must do no I/O.

        A call is replayed only while this stays the same.
        """

    async def invoke(self, prompt: str) -> Any:
        """Send ``prompt`` in exactly one request and return the answer, not its envelope."""
        return await in_thread(self.invoke_sync, prompt)

    def classify(self, error: BaseException) -> Failure:
        """Say what an error from :meth:`invoke` means. By default its type decides."""
        return classify_by_type(error)

    def _user_for_cache(self) -> str | None:
        """Whom the calls are made for, where ``agent_ref`` does not say."""
        return None

    def _offers(self, method: str) -> bool:
        """Whether it has ``reattach``, ``cancel`` or ``poll``, which are optional."""
        return getattr(type(self), method) is not getattr(BaseManagedAgentToolset, method)

    def prepare(self) -> None:
        """Look up the connection and load the SDK, with no agent call. Blocking; may be called again."""

    async def reattach(self, run_id: str) -> Any:
        """Wait for the run that ``current_call.started`` announced, and return its answer."""
        raise RunLost(f"{type(self).__name__} cannot re-attach to a run.")

    async def cancel(self, run_id: str) -> bool | None:
        """
        Stop the run that ``current_call.started`` announced.

        One that has ended or is gone is no error. Returning ``False`` then keeps it from being reported as cancelled.
        """
        return None

    async def poll(self, run_id: str) -> RunStatus:
        """
        Ask once how the run that ``current_call.started`` announced stands, and raise if the vendor does not say.

        It is called in the triggerer, whose event loop it must not block.
        """
        raise NotImplementedError

    def polling_arguments(self) -> dict[str, Any] | None:
        """
        JSON data from which the class builds a toolset that can :meth:`poll` and :meth:`cancel` this one's runs.

        They are stored as they are, so they name a connection and hold no credential. It must do no I/O.
        """
        return None

    async def end_session(self, session: str) -> None:
        """Stop the session that ``current_call.session`` named, in one request. One that is gone is no error."""

    # What a subclass may use.

    @property
    def current_call(self) -> AgentCall:
        """The call being served, inside ``invoke``, ``invoke_sync`` and ``reattach``."""
        return current_call.get() or AgentCall()

    @property
    def _fallback_fields(self) -> list[dict[str, Any]]:
        """The fallbacks' templated fields, as a value that an operator can render and assign back."""
        return [{name: getattr(f, name) for name in f.agent_template_fields} for f in self.fallback]

    @_fallback_fields.setter
    def _fallback_fields(self, rendered: list[dict[str, Any]]) -> None:
        self.fallback = tuple(map(copy.copy, self.fallback))
        for toolset, fields in zip(self.fallback, rendered, strict=True):
            for name, value in fields.items():
                setattr(toolset, name, value)

    # As a pydantic-ai toolset.

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self._refuse_at_most_once()
        tools = await super().get_tools(ctx)
        if self._output is not None:
            tool = tools[self.tool_name]
            tool.tool_def = replace(tool.tool_def, return_schema=self._output.schema)
        return tools

    async def execute_tool(
        self, name: str, tool_args: dict[str, Any], *, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        self._refuse_at_most_once()
        return await Caller(self).consult(tool_args["prompt"], for_a_model=True)

    def _refuse_at_most_once(self) -> None:
        if self.at_most_once:
            raise TerminalAgentError(
                f"{self.tool_name!r} is at_most_once, which needs a journal. Give it, unwrapped, to "
                "AgentWorkflowOperator or LLMWorkflowOperator with durable=True."
            )
