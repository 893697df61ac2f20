"""``@task.agent_for_each``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from airflow_managed_agents.decorators.agent_workflow import FunctionOperator, as_task
from airflow_managed_agents.decorators.function_script import FunctionScript
from airflow_managed_agents.operators.agent_for_each import BaseTableOperator
from airflow_managed_agents.operators.table_arguments import PLACES, check_given, checking_when_expanded

__all__ = ["agent_for_each_task"]


class _AgentForEachDecoratedOperator(FunctionOperator, BaseTableOperator):
    custom_operator_name = "@task.agent_for_each"
    template_fields: Sequence[str] = (*FunctionOperator.template_fields, *PLACES)

    def __init__(self, *, op_kwargs: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        # `expand` and `partial` can give a decorated task only its function's arguments.
        given, defaults = dict(op_kwargs or {}), kwargs["default_args"]
        for name in given.keys() & PLACES:
            # Airflow adds default_args to those, and they must not replace what the decorator was given.
            if name not in kwargs or name not in defaults or given[name] is not defaults[name]:
                kwargs[name] = given[name]
        super().__init__(op_kwargs=given, **kwargs)
        self.op_kwargs = {name: value for name, value in self.op_kwargs.items() if name not in PLACES}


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
    check_given(kwargs)
    places = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in PLACES]
    # The function's `-> dict` is not about the task's XCom.
    options = {"multiple_outputs": False, **kwargs}
    return checking_when_expanded(as_task(python_callable, function, _AgentForEachDecoratedOperator, options, places))
