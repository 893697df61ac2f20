"""``@task.llm_workflow``."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from airflow.sdk import Context
from airflow.sdk.bases.decorator import DecoratedOperator, determine_kwargs, task_decorator_factory

from airflow_managed_agents.operators.base import mappable
from airflow_managed_agents.operators.llm_workflow import LLMWorkflowOperator

__all__ = ["llm_workflow_task"]


class _LLMWorkflowDecoratedOperator(DecoratedOperator, LLMWorkflowOperator):
    custom_operator_name = "@task.llm_workflow"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *LLMWorkflowOperator.template_fields)
    shallow_copy_attrs = (*DecoratedOperator.shallow_copy_attrs, *LLMWorkflowOperator.shallow_copy_attrs)  # type: ignore[misc]

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=op_kwargs, prompt="", **kwargs)

    def _prompt(self, context: Context) -> str:
        kwargs = determine_kwargs(self.python_callable, self.op_args, {**context, **self.op_kwargs})
        # Not rendered: it may hold text from an XCom or an agent.
        self.prompt = self.python_callable(*self.op_args, **kwargs)
        return super()._prompt(context)


def llm_workflow_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """
    Make a task of a function that returns the prompt for a model that writes the workflow.

    The keyword arguments are ``LLMWorkflowOperator``'s, less ``prompt``.
    """
    return task_decorator_factory(
        python_callable, decorated_operator_class=_LLMWorkflowDecoratedOperator, **mappable(kwargs)
    )
