"""Reaching a toolset's remote runs from where its Dag is not: the triggerer, and ``managed-agents cancel``."""

import importlib
import inspect
import json
import logging
import sys
from typing import Any

from airflow_managed_agents.masking import masked
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset

log = logging.getLogger(__name__)

#: JSON data: the import path of a toolset's ``class``, the ``arguments`` to build it with, and, if its vendor forgets
#: a finished run, the seconds that one is ``kept_for``.
Recipe = dict[str, Any]

#: A subclass may override these and still have its runs polled by the class that it extends.
_NO_PART_IN_A_POLL = frozenset({"agent_ref", "invoke", "invoke_sync", "end_session", "execute_tool", "get_tools"})
#: The trigger polls several times within a run's lifetime, which must not become a flood.
_SHORTEST_LIFETIME = 60.0


def can_reattach(toolset: object) -> bool:
    return isinstance(toolset, BaseManagedAgentToolset) and toolset._offers("reattach")


def recipe_of(toolset: BaseManagedAgentToolset) -> Recipe | None:
    """It never raises: a task can do without a recipe, since a timer then wakes it."""
    try:
        return checked_recipe(toolset)
    except Exception as error:
        log.debug("The runs of %s cannot be polled: %r", toolset.tool_name, masked(str(error)))
        return None


def checked_recipe(toolset: BaseManagedAgentToolset) -> Recipe | None:
    """Like :func:`recipe_of`, but it raises what is wrong with a toolset that has ``polling_arguments``."""
    if (given := toolset.polling_arguments()) is None:
        return None
    arguments = json.loads(json.dumps(given, allow_nan=False))
    if not isinstance(given, dict) or arguments != given:
        raise ValueError("polling_arguments() must return a dict of JSON data.")
    if masked(arguments) is not arguments:
        raise ValueError("polling_arguments() holds a secret. Name a connection in its place.")
    kind = _class_that_polls(type(toolset))
    if kind(**json.loads(json.dumps(arguments))).polling_arguments() != arguments:
        raise ValueError(f"{kind.__name__}(**polling_arguments()) must give a toolset with the same arguments.")
    recipe: Recipe = {"class": _import_path(kind), "arguments": arguments}
    if toolset.run_lifetime is not None:
        recipe["kept_for"] = max(float(toolset.run_lifetime), _SHORTEST_LIFETIME)
    return recipe


def rebuilt(recipe: Recipe) -> BaseManagedAgentToolset:
    """Blocking, since it may import an SDK. Any exception means that this process cannot build it."""
    module, _, name = recipe["class"].rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and issubclass(kind, BaseManagedAgentToolset)):
        raise TypeError(f"{recipe['class']} is no managed-agent toolset.")
    return kind(**recipe["arguments"])


def _class_that_polls(kind: type[BaseManagedAgentToolset]) -> type[BaseManagedAgentToolset]:
    """The class that wrote ``polling_arguments``, unless a subclass might poll in another way."""
    author = next(base for base in kind.__mro__ if "polling_arguments" in vars(base))
    if not issubclass(author, BaseManagedAgentToolset):  # A mixin speaks for the class that uses it.
        return kind
    if not any(_overrides(kind, author, name) for name in set(dir(author)) - _NO_PART_IN_A_POLL):
        return author
    if kind.__init__ is not author.__init__:  # Its methods may need what only its own arguments would set.
        raise ValueError(f"{kind.__name__} has its own constructor and methods, so it needs its own polling_arguments.")
    return kind


def _overrides(kind: type, base: type, name: str) -> bool:
    if name.startswith("__"):
        return False
    own = inspect.getattr_static(kind, name)
    return own is not inspect.getattr_static(base, name) and (callable(own) or hasattr(own, "__get__"))


def _import_path(kind: type) -> str:
    """A journal outlives a release, so a class in a private module is named by the package that exports it."""
    public = kind.__module__.partition("._")[0]
    for module in (public, kind.__module__):
        if module != "__main__" and getattr(sys.modules.get(module), kind.__qualname__, None) is kind:
            return f"{module}.{kind.__qualname__}"
    raise ValueError(f"{kind.__qualname__} cannot be imported. Define it at the top level of a module.")
