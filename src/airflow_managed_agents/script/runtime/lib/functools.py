from collections.abc import Callable
from typing import Any

from ..attributes import CachedProperty as cached_property

__all__ = ["cached_property", "wraps"]

#: What each wrapper wraps. A function of Monty's holds no attributes.
wrapped: dict[Any, Any] = {}


def wraps(function: Any) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        wrapped[wrapper] = function
        return wrapper

    return decorate
