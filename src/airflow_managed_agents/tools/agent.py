"""A pydantic-ai ``Agent`` as a tool."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import exceptions as pai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models import Model
from pydantic_ai.usage import RunUsage, UsageLimits

from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.masking import masked
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.tools.local import as_part_of_a_workflow, storable
from airflow_managed_agents.tools.prompt import PromptTool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import with_data
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """
    How local agents are run.

    :param model: Replaces each agent's own.
    :param usage_limits: For each call by itself.
    :param totals: What each call's usage is added to.
    """

    deps: Any = None
    model: Model | None = None
    usage_limits: UsageLimits | None = None
    totals: Sequence[RunUsage] = ()


def classify_model_error(error: BaseException) -> Failure:
    """Sort what a pydantic-ai run raises. Its tools may have run before any of these."""
    if isinstance(error, pai.ContentFilterError):
        return Failure(Bucket.REPHRASE, message=f"content_filter: {error.message}")
    if isinstance(error, pai.ModelContextWindowExceededError | pai.OutputTokenLimitExceeded):
        return Failure(Bucket.REPHRASE, message=f"too_long: {error}")
    if isinstance(error, pai.OutputRetriesExceeded):
        return Failure(Bucket.REPHRASE, message=f"bad_output: {error.message}")
    if isinstance(error, pai.UserError | pai.UsageLimitExceeded | pai.ModelRequestRejectedError):
        return Failure(Bucket.TERMINAL)
    if isinstance(error, pai.ModelHTTPError) and error.status_code in (400, 401, 403, 404, 422):
        return Failure(Bucket.TERMINAL)
    if isinstance(error, pai.UnexpectedModelBehavior) and not isinstance(error, pai.ModelAPIError):
        return Failure(Bucket.TRANSIENT, agent_failed=True, message=f"crashed: {error.message}")
    # What a tool inside the run says about its own request does not speak for the whole run.
    return replace(classify_by_type(error), reached=Reached.MAYBE)


class AgentTool(PromptTool):
    """A pydantic-ai ``Agent``. Its conversations are its message history."""

    holds_conversations = True

    def __init__(self, entry: WorkflowTool, agent: AbstractAgent[Any, Any], options: AgentOptions) -> None:
        if (name := entry.known_name) is None:
            raise ValueError("An Agent in toolsets needs a name: Agent(..., name=) or WorkflowTool(agent, name=).")
        model = options.model or agent.model
        model_name = model if isinstance(model, str | None) else model.model_name
        super().__init__(
            entry,
            name=name,
            description=agent.description or f"Asks the agent {name}.",
            platform="pydantic-ai",
            agent=f"{agent.name or name} ({model_name}, {_fingerprint(agent)})",
        )
        self._agent = agent
        self._options, self.sees_deps = options, options.deps is not None
        self.returns = self.TEXT if agent.output_type is str else agent.output_json_schema()

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        history = ModelMessagesTypeAdapter.validate_json(call.handle) if call.handle else None
        usage = RunUsage()
        try:
            with as_part_of_a_workflow():
                result = await self._agent.run(
                    with_data(arguments["prompt"], arguments.get("data")),
                    message_history=history,
                    usage=usage,
                    infer_name=False,
                    deps=self._options.deps,
                    model=self._options.model,
                    usage_limits=self._options.usage_limits,
                )
        finally:
            for total in self._options.totals:
                total.incr(usage)
            call.input_tokens, call.output_tokens = usage.input_tokens, usage.output_tokens
        if call.in_conversation:
            call.handle = json.dumps(masked(json.loads(result.all_messages_json())))
        return storable(result.output)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        return classify_model_error(error)


def _fingerprint(agent: AbstractAgent[Any, Any]) -> str:
    """A digest of the fixed instructions and the output type, so that changing either makes it another agent."""
    # pydantic-ai has no public getter for these. A wrapper of an agent has neither.
    parts = [*getattr(agent, "_instructions", ()), *getattr(agent, "_system_prompts", ())]
    texts = [getattr(part, "instruction", part) for part in parts]
    shape = [] if agent.output_type is str else [agent.output_json_schema()]
    return digest([text for text in texts if isinstance(text, str)], *shape)[:8]
