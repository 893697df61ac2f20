"""The contract that every managed agent meets."""

import asyncio
import copy
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_ai import RunContext
from pydantic_ai.toolsets import ToolsetTool

from airflow_managed_agents.exceptions import AgentFailed, Reached, RunLost, TerminalAgentError
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.answers import OutputType, check_size
from airflow_managed_agents.toolsets.call import AgentCall, current_call
from airflow_managed_agents.toolsets.common_ai import (
    CommonAgentToolset,
    ManagedAgentRef,
    mask_secrets,
    serialize_for_llm,
)
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type

__all__ = ["BaseManagedAgentToolset"]

log = logging.getLogger(__name__)

_CANCEL_SECONDS = 5.0


class BaseManagedAgentToolset(CommonAgentToolset):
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
    :param shared: All calls in a workflow run are turns of one conversation.
    :param fallback: Toolsets to try, in order, when this agent is down.
    :param max_retries: How often a calling model may rephrase.
    """

    at_most_once: bool = False
    fallback: tuple["BaseManagedAgentToolset", ...] = ()
    #: Used when ``timeout`` is ``None``.
    default_timeout: ClassVar[float | None] = None
    #: Whether ``invoke`` continues a conversation from ``current_call.handle``.
    holds_conversations: bool = False
    #: The idle seconds after which the vendor may have forgotten a conversation.
    conversation_lifetime: float | None = None
    #: The attributes that an operator renders with Jinja, on a copy.
    agent_template_fields: Sequence[str] = ()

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
        shared: bool = False,
        fallback: Sequence["BaseManagedAgentToolset"] = (),
        max_retries: int = 1,
    ) -> None:
        cls = type(self)
        if cls.invoke is BaseManagedAgentToolset.invoke and cls.invoke_sync is CommonAgentToolset.invoke_sync:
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
        self.output_type = output_type
        self.send_schema = send_schema
        self.max_concurrency = max_concurrency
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

    def prepare(self) -> None:
        """Look up the connection and load the SDK, with no agent call. Blocking; may be called again."""

    async def reattach(self, run_id: str) -> Any:
        """Wait for the run that ``current_call.started`` announced, and return its answer."""
        raise RunLost(f"{type(self).__name__} cannot re-attach to a run.")

    async def cancel(self, run_id: str) -> None:
        """Stop the run that ``current_call.started`` announced."""

    # What a subclass and the workflow may use.

    @property
    def tool_name(self) -> str:
        return self._tool_name

    @property
    def description(self) -> str:
        return self._description

    @property
    def current_call(self) -> AgentCall:
        """The call being served, inside ``invoke``, ``invoke_sync`` and ``reattach``."""
        return current_call.get() or AgentCall()

    def _resolve_agent_ref(self) -> ManagedAgentRef:
        ref = self.agent_ref
        if isinstance(ref, ManagedAgentRef):
            return ref
        return ManagedAgentRef(ref["platform"], ref["name"], ref.get("version"))

    def _member(self, call: AgentCall) -> "BaseManagedAgentToolset":
        """The toolset that has, or last had, this call."""
        return self.fallback[call.served_by - 1] if call.served_by else self

    def _read(self, answer: str) -> Any:
        return answer if self._output is None else self._output.read(answer)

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

    # One call, from the first agent to the last fallback.

    async def _consult(self, prompt: str, call: AgentCall, *, at_most_once: bool = False) -> str:
        """Return the answer as masked text. After a failure, ``_member(call)`` is the one to classify it."""
        call.prompt = self._with_schema(prompt)
        if not self.fallback or call.in_conversation:
            return await self._attempt(call)
        failures: list[tuple[int, Exception, Failure]] = []
        for call.served_by, member in enumerate((self, *self.fallback)):
            call.run_id = None
            try:
                return await member._attempt(call)
            except Exception as error:
                failure = member.classify(error)
                broken_standby = call.served_by > 0 and failure.bucket is Bucket.TERMINAL
                may_have_acted = at_most_once and (call.run_id or failure.reached is not Reached.NO)
                if may_have_acted or not (failure.is_outage or broken_standby):
                    raise
                failures.append((call.served_by, error, failure))
                name = member._resolve_agent_ref().name
                call.warnings.append(f"{name} did not answer ({type(error).__name__}: {error})")
        # A throttle is waited out and sent again, so it must not stand for an agent that was reached.
        reached = (f for f in failures if f[2].is_outage and f[2].reached is not Reached.NO)
        call.served_by, first, _ = next(reached, failures[0])
        raise first

    async def _collect_run(self, prompt: str, call: AgentCall) -> str:
        """Like :meth:`_consult`, for a call that an earlier try started as ``call.run_id``."""
        call.prompt = self._with_schema(prompt)
        if call.served_by > len(self.fallback):
            call.served_by = 0
            raise RunLost("The fallback that had the call has been removed.")
        return await self._member(call)._attempt(call, reattach=True)

    def _with_schema(self, prompt: str) -> str:
        return self._output.add_schema(prompt) if self._output and self.send_schema else prompt

    async def _attempt(self, call: AgentCall, *, reattach: bool = False) -> str:
        token = current_call.set(call)
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                if reattach and call.run_id:
                    answer = await self.reattach(call.run_id)
                else:
                    answer = await self.invoke(call.prompt)
        except TimeoutError:
            if not deadline.expired():
                raise
            call.abandoned = True
            fate = "Its run was cancelled" if await self._cancel(call) else "The agent may still be running"
            raise AgentFailed(
                f"timeout: {self.tool_name} gave no answer within {self.timeout:g} s. {fate}.",
                reached=Reached.MAYBE,
            ) from None
        except asyncio.CancelledError:
            call.abandoned = True
            if not call.durable:  # To a durable run, a stop looks like an eviction, and it will be back.
                await self._cancel(call)
            raise
        finally:
            current_call.reset(token)
        masked = call.masked(answer, mask_secrets(answer))
        return check_size(masked if isinstance(masked, str) else serialize_for_llm(masked))

    async def _cancel(self, call: AgentCall) -> bool:
        if call.run_id is None:
            return False
        try:
            await asyncio.wait_for(self.cancel(call.run_id), _CANCEL_SECONDS)
        except Exception as error:
            log.warning("Could not cancel run %r of %s: %r", call.run_id, self.tool_name, error)
            return False
        return True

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
        call = AgentCall()
        try:
            return self._read(await self._consult(tool_args["prompt"], call))
        finally:
            ref = self._member(call)._resolve_agent_ref()
            log.info("Consulted managed agent %s on %s", ref.name, ref.platform)
            for warning in call.warnings:
                log.warning("%s: %r", self.tool_name, warning)

    def _refuse_at_most_once(self) -> None:
        if self.at_most_once:
            raise TerminalAgentError(
                f"{self.tool_name!r} is at_most_once, which needs a journal. Give it, unwrapped, to "
                "AgentWorkflowOperator or LLMWorkflowOperator with durable=True."
            )
