"""Attributes that Monty does not find: a built-in type's methods as values, and what a decorator makes of a method."""

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

from . import host

_MISSING: Any = ["missing"]
_callers: dict[str, Any] = {}


class Descriptor:
    """A method that is bound by a rule of its own. The rewritten script reads it with :func:`getattr_`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __repr__(self) -> Any:
        host.refuse("The sandbox finds a property only where the script names it, as in an f-string.", 0)

    def _bind(self, owner: Any, name: str) -> Any:
        return self.function


class ClassMethod(Descriptor):
    def _bind(self, owner: Any, name: str) -> Any:
        return partial(self.function, owner if isinstance(owner, type) else type(owner))


class Property(Descriptor):
    def _bind(self, owner: Any, name: str) -> Any:
        return self.function(owner)


class CachedProperty(Descriptor):
    def _bind(self, owner: Any, name: str) -> Any:
        setattr(owner, name, value := self.function(owner))
        return value


def _find(owner: Any, name: str) -> Any:
    if (value := builtins.getattr(owner, name, _MISSING)) is not _MISSING:
        return value._bind(owner, name) if isinstance(value, Descriptor) else value
    is_class = isinstance(owner, type)
    takes_class = host.methods.get(name, {}).get((owner if is_class else type(owner)).__name__)
    if takes_class is None:
        return _MISSING
    if name not in _callers:  # Monty finds such a method only where it is called. The name is one of the host's.
        _callers[name] = eval(f"lambda owner, /, *args, **kwargs: owner.{name}(*args, **kwargs)")
    return _callers[name] if is_class and not takes_class else partial(_callers[name], owner)


def getattr_(owner: Any, name: str, *default: Any) -> Any:
    return builtins.getattr(owner, name, *default) if (value := _find(owner, name)) is _MISSING else value


def hasattr_(owner: Any, name: str) -> bool:
    return _find(owner, name) is not _MISSING


def added(owner: Any, name: str, member: Any) -> Any:
    """The owner's attribute of this name or, if it has none, the stand-in from ``members.py``."""
    if hasattr(owner, name):
        return getattr(owner, name)
    if isinstance(member, Descriptor):
        return member._bind(owner, name)
    return member if isinstance(owner, type) else partial(member, owner)


def inherited(below: Any, owner: Any, name: str) -> Any:
    """``super().name``, in a method of the class ``below``."""
    order = (owner if isinstance(owner, type) else type(owner)).__mro__
    for base in order[order.index(below) + 1 : -1]:
        if (value := getattr(base, name, _MISSING)) is not _MISSING:
            return value._bind(owner, name) if isinstance(value, Descriptor) else partial(value, owner)
    if name in ("__init__", "__init_subclass__"):
        return lambda: None
    raise AttributeError(f"'super' object has no attribute {name!r}")


def delete(container: Any, key: Any) -> None:
    """``del container[key]``."""
    if hasattr(container, "__delitem__"):
        container.__delitem__(key)
    elif type(container).__name__ == "Counter":
        container.pop(key, None)
    elif isinstance(container, dict):
        container.pop(key)
    elif type(container).__name__ not in ("list", "deque"):
        raise TypeError(f"{type(container).__name__!r} object does not support item deletion")
    elif isinstance(container, list) and not isinstance(key, slice):
        container.pop(key)
    else:
        places = range(len(container))[key]
        gone = set(places) if isinstance(key, slice) else {places}
        kept = [item for place, item in enumerate(container) if place not in gone]
        container.clear()
        container.extend(kept)
