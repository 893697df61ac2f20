"""Works out which arguments each instance of a mapped task, or of a task in a mapped group, is given."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.exceptions import AirflowSkipException

from airflow_managed_agents.operators.xcom_row import expanded_over

#: A value that each instance gets for itself, and that cannot be known from here.
OWN: Any = object()


def comes_later(value: object) -> bool:
    """Whether Airflow puts something else in its place as it renders the task."""
    return value is OWN or callable(value) or hasattr(value, "iter_references")


def arguments_of_each(task: Any, names: Collection[str], context: Context | None = None) -> list[dict[str, Any]]:
    """
    For each instance, those of ``names`` that it has, not rendered.

    :param task: As its Dag holds it.
    :param context: With it, XComs are pulled. Without, an XCom that is expanded over stands for two instances.
    """
    if task.is_mapped:
        partial = task.partial_kwargs
        pinned = partial.get("op_kwargs", partial)
        fixed = {**task.dag.default_args, **task.task_group.default_args, **partial, **pinned}
        unknown = {name: OWN for name in names if name not in pinned}
        rows = (fixed | (unknown if row is OWN else dict(row)) for row in _rows(expanded_over(task), names, context))
        return [{name: row[name] for name in names if name in row} for row in rows]
    given = {name: getattr(task, name) for name in names}
    if (group := task.get_closest_mapped_task_group()) is None:
        return [given]
    keys = {name: key for name, value in given.items() if (key := _key_in_group(value))}
    given |= {name: OWN for name, value in given.items() if name in keys or _comes_from(group, value)}
    return [
        given | {name: row.get(key, OWN) for name, key in keys.items() if row is not OWN}
        for row in _rows(group._expand_input.value, keys.values(), context)
    ]


def _key_in_group(value: object) -> str | None:
    """The parameter of a mapped group's function that this stands for."""
    return getattr(value, "_key", None) if comes_later(value) else None


def _comes_from(group: Any, value: object) -> bool:
    return any(task.get_closest_mapped_task_group() is group for task, _ in XComArg.iter_xcom_references(value))


def _rows(over: Any, wanted: Collection[str], context: Context | None) -> list[Any]:
    if isinstance(over, Mapping):
        columns = [_items(values, context, fetch=name in wanted) for name, values in over.items()]
        return [dict(zip(over, row, strict=True)) for row in itertools.product(*columns)]
    rows = (row.resolve(context) if context and isinstance(row, XComArg) else row for row in _items(over, context))
    return [row if isinstance(row, Mapping) else OWN for row in rows]


def _items(values: Any, context: Context | None, *, fetch: bool = True) -> Iterator[Any]:
    if isinstance(values, XComArg):
        values = values.resolve(context) if context else [OWN, OWN]
    values = list(values.items()) if isinstance(values, Mapping) else values
    for index in range(len(values)):
        with suppress(AirflowSkipException):  # A function of `map` drops an instance in this way.
            yield values[index] if fetch else OWN
