"""One tool of a pydantic-ai toolset."""

import inspect
import keyword
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolReturn
from pydantic_ai import exceptions as pai
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import to_jsonable_python

from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.tools.base import KEY, CallArguments, Tool, read_key
from airflow_managed_agents.tools.local import as_part_of_a_workflow, storable
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import CommonAgentToolset, ref_if_known
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.toolsets.leaves import leaves

_Parameter = inspect.Parameter


class FunctionTool(Tool):
    """``toolset`` is the user's own, and names the agent. ``called`` is the same with no masking."""

    def __init__(
        self,
        entry: WorkflowTool,
        toolset: AbstractToolset[Any],
        called: AbstractToolset[Any],
        tool: ToolsetTool[Any],
        ctx: RunContext[Any],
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
        self._toolset, self._tool, self._ctx = called, tool, ctx
        self.parameters = definition.parameters_json_schema
        self.returns = definition.return_schema
        self.max_concurrency = 1 if definition.sequential else None
        self.signature, self.sees_deps = _signature_of(self.parameters), ctx.deps is not None

    def why_a_key(self, *, in_table: bool) -> str | None:
        why = super().why_a_key(in_table=in_table)
        is_taken = why and "key" in self.parameters.get("properties", ())
        return f"{why}. The tool's own parameter `key` is in the way, so rename that" if is_taken else why

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        bound = self.signature.bind(*args, **kwargs).arguments
        bound.update(bound.pop("_wf_more", {}))
        key = None if "key" in self.parameters.get("properties", ()) else read_key(bound.pop("key", None))
        arguments = to_jsonable_python(_in_order(bound), inf_nan_mode="constants", fallback=_refuse_object)
        try:
            self._tool.args_validator.validate_python(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise TypeError("; ".join(problems)) from None
        return CallArguments(arguments, key)

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        name = self._tool.tool_def.name
        ctx = replace(self._ctx, tool_name=name, tool_call_id=call.call_id)
        validated = self._tool.args_validator.validate_python(arguments)
        with as_part_of_a_workflow():
            result = await self._toolset.call_tool(name, validated, ctx, self._tool)
        return storable(result.return_value if isinstance(result, ToolReturn) else result)

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        if isinstance(error, pai.ApprovalRequired | pai.CallDeferred):
            message = f"{self.name} wants approval or to run elsewhere, which a script cannot wait for."
            return Failure(Bucket.TERMINAL, message=message)
        if isinstance(error, pai.ToolFailed):
            return Failure(Bucket.TRANSIENT, Reached.YES, agent_failed=True, message=f"crashed: {error}")
        return classify_by_type(error)


def _in_order(value: Any) -> Any:
    """Sort each set, since another process would list it in another order and so make it another call."""
    if isinstance(value, dict):
        return {key: _in_order(item) for key, item in value.items()}
    # Numbers hash alike in every process, and stored identities have them in that order.
    if isinstance(value, set | frozenset) and not all(isinstance(item, int | float) for item in value):
        return sorted(map(_in_order, value), key=repr)
    return list(map(_in_order, value)) if type(value) in (list, tuple) else value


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
