"""Reaching a toolset's remote runs from where its Dag is not: the triggerer, and ``managed-agents cancel``."""

import importlib
from typing import Any

from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset

#: JSON data: the import path of a toolset's ``class``, and the ``arguments`` to build it with.
Recipe = dict[str, Any]


def can_reattach(toolset: object) -> bool:
    return isinstance(toolset, BaseManagedAgentToolset) and toolset._offers("reattach")


def recipe_of(toolset: BaseManagedAgentToolset) -> Recipe | None:
    if (arguments := toolset.polling_arguments()) is None:
        return None
    return {"class": f"{type(toolset).__module__}.{type(toolset).__qualname__}", "arguments": arguments}


def rebuilt(recipe: Recipe) -> BaseManagedAgentToolset:
    """Blocking, since it may import an SDK. Any exception means that this process cannot build it."""
    module, _, name = recipe["class"].rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and issubclass(kind, BaseManagedAgentToolset)):
        raise TypeError(f"{recipe['class']} is no managed-agent toolset.")
    return kind(**recipe["arguments"])
