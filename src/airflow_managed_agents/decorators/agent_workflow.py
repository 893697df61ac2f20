"""``@task.agent_workflow``."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_managed_agents.decorators.function_script import FunctionScript
from airflow_managed_agents.operators.base import BaseWorkflowOperator, mappable
from airflow_managed_agents.script.source import Script

if TYPE_CHECKING:
    from airflow_managed_agents.tools.catalog import Catalog

__all__ = ["agent_workflow_task"]


class FunctionOperator(DecoratedOperator, BaseWorkflowOperator):
    """Runs a decorated function as a script."""

    template_fields: Sequence[str] = DecoratedOperator.template_fields
    shallow_copy_attrs = (*DecoratedOperator.shallow_copy_attrs, *BaseWorkflowOperator.shallow_copy_attrs)  # type: ignore[misc]

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=op_kwargs, **kwargs)

    def execute(self, context: Context) -> Any:
        return self._run_script(context, partial(self._script_and_inputs, context))

    def _script_and_inputs(self, context: Context, catalog: "Catalog") -> tuple[Script, dict[str, Any]]:
        function: FunctionScript = self.python_callable.function_script  # type: ignore[attr-defined]
        inputs = dict(function.signature.bind_partial(*self.op_args, **self.op_kwargs).arguments)
        for name in function.input_names(catalog.names, inputs):
            if name in inputs:
                continue
            # As with @task, a parameter such as `ds` is filled from the context.
            default = function.signature.parameters[name].default
            inputs[name] = context.get(name, None if default is inspect.Parameter.empty else default)
        script, constants = function.program(inputs, catalog.names)
        return script, inputs | constants


class _AgentWorkflowDecoratedOperator(FunctionOperator):
    custom_operator_name = "@task.agent_workflow"


def agent_workflow_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """
    Make a task of an ``async def`` whose source runs in the sandbox.

    Keyword-only parameters that are named after tools are the agents; the other parameters are inputs. The constants,
    plain functions and plain classes that it uses go into the sandbox with it. The keyword arguments are
    ``AgentWorkflowOperator``'s, less ``script``, ``script_file`` and ``inputs``.
    """
    if python_callable is None:
        return partial(agent_workflow_task, **kwargs)
    return as_task(python_callable, FunctionScript(python_callable), _AgentWorkflowDecoratedOperator, kwargs)


def as_task(
    python_callable: Callable[..., Any],
    function: FunctionScript,
    operator: type[FunctionOperator],
    options: Mapping[str, Any],
    more: Sequence[inspect.Parameter] = (),
) -> Any:
    """:param more: What the Dag's call may give besides the function's own parameters."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{python_callable.__name__} runs only in the sandbox, as a task.")

    # Airflow checks the Dag's call against this signature, and that call gives no agents.
    parameters = [
        p.replace(default=None) if p.kind is p.KEYWORD_ONLY and p.default is p.empty else p
        for p in function.signature.parameters.values()
    ]
    update_wrapper(stand_in, python_callable)
    vars(stand_in).update(__signature__=inspect.Signature([*parameters, *more]), function_script=function)
    return task_decorator_factory(stand_in, decorated_operator_class=operator, **mappable(options))
