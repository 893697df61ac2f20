"""The one walk over a toolset and those that it wraps or combines. Anything that is no toolset has no leaves."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic_ai.toolsets import AbstractToolset

T = TypeVar("T")


def leaves(source: object, kind: type[T]) -> list[T]:
    found: list[object] = []
    if isinstance(source, AbstractToolset):
        source.apply(found.append)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def with_leaves(source: Any, change: Callable[[Any], Any]) -> Any:
    return source.visit_and_replace(change) if isinstance(source, AbstractToolset) else source


def template_fields(leaf: object) -> Sequence[str]:
    return getattr(leaf, "agent_template_fields", None) or ()


def with_templates(source: Any, render: Callable[[Any], object]) -> Any:
    """Have ``render`` change a copy of each leaf that has templated fields. Other tasks share the original."""

    def rendered(leaf: Any) -> Any:
        if template_fields(leaf):
            render(leaf := copy.copy(leaf))
        return leaf

    return with_leaves(source, rendered) if any(map(template_fields, leaves(source, object))) else source
