"""
Tells which of a mapped task's arguments came from an XCom, so that Jinja never sees them.

Airflow spares what ``expand`` takes from an XCom. With ``expand_kwargs`` it renders that text, and spares instead an
``XComArg`` that is a value in a row, which then stays unresolved. It spares an object whose ``id`` is in ``seen_oids``.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.definitions.xcom_arg import ConcatXComArg, MapXComArg, ZipXComArg

_JINJA = re.compile(r"\{[{%#]")


class XComRow:
    """
    The arguments of one map index that an XCom gave, directly or through the functions of ``map``.

    :param arguments: What Airflow constructed that index's operator with.
    """

    def __init__(self, mapped: MappedOperator, arguments: Mapping[str, Any], map_index: int) -> None:
        over, own = expanded_over(mapped), mapped.partial_kwargs
        if hasattr(mapped, "python_callable"):
            arguments, own = arguments["op_kwargs"], own["op_kwargs"]
        self._by_expand = isinstance(over, Mapping)
        row = over[map_index] if isinstance(over, Sequence) else over
        self._sources: dict[str, XComArg] = {}
        if isinstance(row, XComArg):
            self._sources = {name: row for name in arguments if name not in own or arguments[name] is not own[name]}
        elif self._by_expand:
            self._sources = {name: source for name, source in row.items() if isinstance(source, XComArg)}
        self._values = {name: list(_from_xcom(arguments[name], source)) for name, source in self._sources.items()}

    def spared(self, by_airflow: set[int]) -> set[int]:
        """The ``seen_oids`` to render with."""
        own = {id(value) for values in self._values.values() for value in values}
        return own | by_airflow if self._by_expand else own

    def lookalikes(self) -> list[str]:
        """The arguments of ``expand_kwargs`` that Airflow's own operators would have rendered."""
        return [] if self._by_expand else [name for name, values in self._values.items() if has_jinja(values)]

    def may_have_written(self, name: str, context: Context) -> bool:
        """Whether a template inside an object that ``map`` built for this argument may be the XCom's text."""
        steps = _steps(self._sources[name]) if name in self._sources else ()
        pulled = (step.resolve(context) for step in steps if not _parts(step))
        # A mapped task's XComs come as a lazy sequence.
        return any(has_jinja(list(value) if isinstance(value, Sequence) else value) for value in pulled)


def expanded_over(mapped: Any) -> Any:
    """What was given to ``expand``, which is a dict, or to ``expand_kwargs``, which is not."""
    return (mapped.op_kwargs_expand_input if hasattr(mapped, "python_callable") else mapped.expand_input).value


def has_jinja(value: object) -> bool:
    return any(isinstance(leaf, str) and _JINJA.search(leaf) for leaf in _leaves(value))


def plain_texts(value: object) -> Iterator[str]:
    """The strings in it that are no templates."""
    return (leaf for leaf in _leaves(value) if isinstance(leaf, str) and not _JINJA.search(leaf))


def _from_xcom(value: object, source: XComArg) -> Iterator[object]:
    """Leaves out what a function of ``map`` added: its own templates, and references that are yet to be resolved."""
    functions = [function for step in _steps(source) if isinstance(step, MapXComArg) for function in step.callables]
    written = {id(text) for function in functions for text in _templates_of(function)}
    return (leaf for leaf in _leaves(value) if id(leaf) not in written and not hasattr(leaf, "iter_references"))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, CodeType):
        yield from _leaves(value.co_consts)
    else:
        yield value


def _templates_of(function: object) -> list[str]:
    """A function's literals and the strings that it names. A list or a dict that it names may have collected XComs."""
    if not inspect.isfunction(function):
        return []
    values = [*_leaves(function.__code__), *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The enclosing function never set it.
            values.append(cell.cell_contents)
    return [value for value in values if isinstance(value, str) and has_jinja(value)]


def _steps(source: XComArg) -> Iterator[XComArg]:
    yield source
    for part in _parts(source):
        yield from _steps(part)


def _parts(source: XComArg) -> Sequence[XComArg]:
    if isinstance(source, MapXComArg):
        return [source.arg]
    return source.args if isinstance(source, ZipXComArg | ConcatXComArg) else ()
