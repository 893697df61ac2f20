"""A workflow without Airflow's scheduler or database."""

import os
from collections.abc import Coroutine, Mapping
from typing import Any, Literal, Protocol, TypedDict, Unpack, overload

from airflow_managed_agents.options import Options, ResourceLimits, Toolsets, as_entries, picked
from airflow_managed_agents.replay.events import Observer
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.tools.prompt import Details

__all__ = ["AgentFunction", "Workflow"]


class _CallOptions(TypedDict, total=False):
    key: str | int | None
    conversation: str | None
    data: dict[str, Any] | None
    files: list[str] | tuple[str, ...] | None


class AgentFunction(Protocol):
    """The type of an agent inside a script, for annotating the parameters of ``@task.agent_workflow``."""

    @overload
    def __call__(
        self, prompt: str, *, details: Literal[True], **options: Unpack[_CallOptions]
    ) -> Coroutine[Any, Any, Details]: ...
    @overload
    def __call__(
        self, prompt: str, *, details: bool = False, **options: Unpack[_CallOptions]
    ) -> Coroutine[Any, Any, Any]: ...
    def __call__(
        self,
        prompt: str,
        *,
        key: str | int | None = None,
        conversation: str | None = None,
        data: dict[str, Any] | None = None,
        files: list[str] | tuple[str, ...] | None = None,
        details: bool = False,
    ) -> Coroutine[Any, Any, Any]: ...


class Workflow:
    """
    A sandboxed Python script over agents and tools.

    :param script: The script's text. Each tool is an async function in it, and its last expression is its value.
    :param script_file: A path to read the script from instead.
    :param toolsets: Managed-agent toolsets, other pydantic-ai toolsets, ``Agent`` objects, or ``WorkflowTool``.
    :param max_calls: The script is stopped as soon as it asks for more calls than this.
    :param max_concurrency: The most calls in flight.
    :param max_tokens: No new call starts once the agents have reported more tokens than this.
    :param throttle_wait: Seconds for which an agent may accept nothing and have no call in flight. After that, a
        throttle is a transient failure.
    :param call_retries: How often a call is sent again within the try, with backoff, after a transient failure. It
        applies to a replayable agent, and to a call that certainly did not arrive.
    :param give_up_after: A replayable agent's call that has failed this often, while the agent answered others,
        raises ``AgentFailed`` in the script.
    :param max_failures: How many ``AgentRejected`` and ``AgentFailed`` the script may catch. A fraction is a share
        of the finished calls, and ``None`` allows any number.
    :param on_event: Called with each event of a run. Its errors are logged and change nothing.
    :param resource_limits: ``max_memory`` in bytes (256 MB) and ``max_duration_secs`` of the script's own running
        time (60), or ``"unlimited"``.
    """

    def __init__(
        self,
        script: str | None = None,
        *,
        script_file: str | os.PathLike[str] | None = None,
        toolsets: Toolsets,
        max_calls: int = Options.max_calls,
        max_concurrency: int = Options.max_concurrency,
        max_tokens: int | None = None,
        throttle_wait: float = Options.throttle_wait,
        call_retries: int = Options.call_retries,
        give_up_after: int | None = None,
        max_failures: float | None = Options.max_failures,
        on_event: Observer | None = None,
        resource_limits: ResourceLimits = None,
    ) -> None:
        self._script = Script.load(script, script_file)
        self._entries = as_entries(toolsets)
        self._options = picked(Options, locals()).check_for(durable=False)

    async def run(self, inputs: Mapping[str, Any] | None = None) -> Any:
        """Run the script with each key of ``inputs`` as a variable, and return its value as JSON data."""
        from airflow_managed_agents.engine.run import Host, run_script

        inputs = {} if inputs is None else inputs
        return await run_script(self._script, inputs, self._entries, self._options, Host(context=inputs))

    def run_sync(self, inputs: Mapping[str, Any] | None = None) -> Any:
        """Like :meth:`run`, for a caller that is not async."""
        return BlockingRunner[Any]().run(self.run(inputs))
