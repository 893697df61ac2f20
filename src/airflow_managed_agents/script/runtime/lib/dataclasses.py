import copy
import dataclasses
from collections.abc import Callable
from typing import Any

__all__ = ["asdict", "astuple", "fields", "replace"]


def fields(class_or_instance: Any) -> tuple[Any, ...]:
    if not dataclasses.is_dataclass(class_or_instance):
        raise TypeError("must be called with a dataclass type or instance")
    return tuple(class_or_instance.__dataclass_fields__.values())


def _pairs(obj: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(obj, field.name)) for field in fields(obj)]


def replace(obj: Any, /, **changes: Any) -> Any:
    return type(obj)(**dict(_pairs(obj)) | changes)


def asdict(obj: Any, *, dict_factory: Callable[[Any], Any] = dict) -> Any:
    return _unpacked(obj, dict_factory)


def astuple(obj: Any) -> Any:
    return _unpacked(obj, lambda pairs: tuple([value for _, value in pairs]))


def _unpacked(obj: Any, make: Callable[[Any], Any]) -> Any:
    return make([(name, _copied(value, make)) for name, value in _pairs(obj)])


def _copied(value: Any, make: Callable[[Any], Any]) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _unpacked(value, make)
    if isinstance(value, dict):
        return {key: _copied(item, make) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_copied(item, make) for item in value])
    return copy.deepcopy(value)
