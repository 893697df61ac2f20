"""Tools that run in the worker itself: a pydantic-ai ``Agent``, and the tools of any other toolset."""

import inspect
import json
import keyword
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolReturn
from pydantic_ai import exceptions as pai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_ai.usage import RunUsage, UsageLimits
from pydantic_core import PydanticSerializationError, to_jsonable_python

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets.answers import check_size
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import CommonAgentToolset, mask_secrets, ref_if_known
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.toolsets.leaves import leaves
from airflow_managed_agents.workflow.options import WorkflowTool
from airflow_managed_agents.workflow.replay import digest
from airflow_managed_agents.workflow.tools import KEY, PromptTool, Request, Tool, read_key

_Parameter = inspect.Parameter

#: True while code runs on behalf of a workflow's tool.
in_workflow: ContextVar[bool] = ContextVar("managed_agents_in_workflow", default=False)


@contextmanager
def as_part_of_a_workflow() -> Iterator[None]:
    token = in_workflow.set(True)
    try:
        yield
    finally:
        in_workflow.reset(token)


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """
    How local agents are run.

    :param model: Replaces each agent's own.
    :param usage_limits: For each call by itself.
    :param total_usage: What each call's usage is added to.
    """

    deps: Any = None
    model: Model | None = None
    usage_limits: UsageLimits | None = None
    total_usage: RunUsage | None = None


def _storable(value: Any, call: AgentCall) -> Any:
    try:
        data = to_jsonable_python(value, inf_nan_mode="constants")
    except (ValueError, PydanticSerializationError) as error:
        raise TerminalAgentError(f"The tool's result cannot be JSON: {error}", reached=Reached.YES) from error
    check_size(data if isinstance(data, str) else json.dumps(data, ensure_ascii=False))
    return call.masked(data, mask_secrets(data))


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
        self._options = options
        self.returns = self.TEXT if agent.output_type is str else agent.output_json_schema()

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        history = ModelMessagesTypeAdapter.validate_json(call.handle) if call.handle else None
        usage = RunUsage()
        try:
            with as_part_of_a_workflow():
                result = await self._agent.run(
                    arguments["prompt"],
                    message_history=history,
                    usage=usage,
                    infer_name=False,
                    deps=self._options.deps,
                    model=self._options.model,
                    usage_limits=self._options.usage_limits,
                )
        finally:
            if self._options.total_usage is not None:
                self._options.total_usage.incr(usage)
            call.input_tokens, call.output_tokens = usage.input_tokens, usage.output_tokens
        if call.in_conversation:
            call.handle = json.dumps(mask_secrets(json.loads(result.all_messages_json())))
        return _storable(result.output, call)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        return classify_model_error(error)


def _fingerprint(agent: AbstractAgent[Any, Any]) -> str:
    """Other fixed instructions, or another output type, make another agent. The former have no public getter."""
    parts = [*getattr(agent, "_instructions", ()), *getattr(agent, "_system_prompts", ())]
    texts = [getattr(part, "instruction", part) for part in parts]
    shape = [] if agent.output_type is str else [agent.output_json_schema()]
    return digest([text for text in texts if isinstance(text, str)], *shape)[:8]


class FunctionTool(Tool):
    """One tool of a pydantic-ai toolset."""

    def __init__(
        self, entry: WorkflowTool, toolset: AbstractToolset[Any], tool: ToolsetTool[Any], ctx: RunContext[Any]
    ) -> None:
        definition = tool.tool_def
        platform, agent = "toolset", f"{toolset.id or type(toolset).__name__}.{definition.name}"
        if isinstance(toolset, CommonAgentToolset):
            platform, agent = toolset.agent_ref.platform, toolset.agent_ref.name
        elif refs := [ref.name for inner in leaves(toolset, CommonAgentToolset) if (ref := ref_if_known(inner))]:
            agent += f" ({', '.join(refs)})"
        super().__init__(
            entry,
            name=definition.name,
            description=definition.description or "",
            platform=platform,
            agent=agent,
        )
        if definition.kind != "function":
            raise ValueError(
                f"The tool {definition.name!r} needs approval or runs elsewhere, which a script cannot wait "
                "for. Leave it out with toolset.filtered(...)."
            )
        self._toolset, self._tool, self._ctx = toolset, tool, ctx
        self.parameters = definition.parameters_json_schema
        self.returns = definition.return_schema
        self.max_concurrency = 1 if definition.sequential else None
        self.signature = _signature_of(self.parameters)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        bound = self.signature.bind(*args, **kwargs).arguments
        bound.update(bound.pop("_wf_more", {}))
        key = None if "key" in self.parameters.get("properties", ()) else read_key(bound.pop("key", None))
        arguments = to_jsonable_python(bound, inf_nan_mode="constants", fallback=_refuse_object)
        try:
            self._tool.args_validator.validate_python(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise TypeError("; ".join(problems)) from None
        return Request(arguments, key)

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        name = self._tool.tool_def.name
        ctx = replace(self._ctx, tool_name=name, tool_call_id=call.call_id)
        validated = self._tool.args_validator.validate_python(arguments)
        with as_part_of_a_workflow():
            result = await self._toolset.call_tool(name, validated, ctx, self._tool)
        return _storable(result.return_value if isinstance(result, ToolReturn) else result, call)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        if isinstance(error, pai.ApprovalRequired | pai.CallDeferred):
            message = f"{self.name} wants approval or to run elsewhere, which a script cannot wait for."
            return Failure(Bucket.TERMINAL, message=message)
        if isinstance(error, pai.ToolFailed):
            return Failure(Bucket.TRANSIENT, Reached.YES, agent_failed=True, message=f"crashed: {error}")
        return classify_by_type(error)


def _refuse_object(value: object) -> Any:
    raise TypeError("the arguments must be strings, numbers, lists or dicts")


def _signature_of(schema: dict[str, Any]) -> inspect.Signature:
    """Parameters can be positional, in the schema's order, until a required one follows an optional one."""
    properties = schema.get("properties", {})
    names = [name for name in properties if name.isidentifier() and not keyword.iskeyword(name)]
    parameters: list[inspect.Parameter] = []
    positional = True
    for name in names:
        required = name in schema.get("required", ())
        if required and parameters and parameters[-1].default is None:
            positional = False
        kind = _Parameter.POSITIONAL_OR_KEYWORD if positional else _Parameter.KEYWORD_ONLY
        parameters.append(_Parameter(name, kind, default=_Parameter.empty if required else None))
    if "key" not in properties:
        parameters.append(KEY)
    if schema.get("additionalProperties") or len(names) < len(properties):
        parameters.append(_Parameter("_wf_more", _Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)
