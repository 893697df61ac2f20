from typing import Any

__all__ = ["NewType", "TypeVar"]


def TypeVar(name: str, *constraints: Any, **options: Any) -> Any:
    return Any


def NewType(name: str, tp: Any) -> Any:
    return lambda value: value
