"""``@task.agent_for_each``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from airflow_managed_agents.decorators.agent_workflow import FunctionOperator, as_task
from airflow_managed_agents.decorators.function_script import FunctionScript
from airflow_managed_agents.operators.agent_for_each import PLACES, BaseTableOperator, check_table

__all__ = ["agent_for_each_task"]


class _AgentForEachDecoratedOperator(FunctionOperator, BaseTableOperator):
    custom_operator_name = "@task.agent_for_each"
    template_fields: Sequence[str] = (*FunctionOperator.template_fields, *PLACES)

    def __init__(self, *, op_kwargs: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        # `expand` and `partial` can give a decorated task only its function's arguments.
        given = dict(op_kwargs or {})
        kwargs |= {name: given.pop(name) for name in PLACES if name in given}
        super().__init__(op_kwargs=given, **kwargs)


def agent_for_each_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """
    Make a task of an ``async def`` that runs in the sandbox once for each row, which is its parameter ``row``.

    Its other parameters are as for ``@task.agent_workflow``. The keyword arguments are ``AgentForEachOperator``'s, less
    ``script``, ``script_file`` and ``inputs``. ``rows``, ``result_path`` and ``failure_path`` can also be given to the
    call, or to ``partial`` and ``expand``.
    """
    if python_callable is None:
        return partial(agent_for_each_task, **kwargs)
    function = FunctionScript(python_callable, "@task.agent_for_each", per_row=True)
    own = function.signature.parameters
    if taken := [name for name in PLACES if name in own]:
        raise TypeError(f"{taken[0]} is an argument of the task, so {python_callable.__name__} cannot have one too.")
    check_table(kwargs)
    places = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in PLACES]
    # The function's `-> dict` is not about the task's XCom.
    options = {"multiple_outputs": False, **kwargs}
    return as_task(python_callable, function, _AgentForEachDecoratedOperator, options, places)
