from typing import Any

__all__ = ["ABC", "abstractmethod"]


class ABC:
    """It does not keep an abstract class from being instantiated."""


def abstractmethod(funcobj: Any) -> Any:
    return funcobj
