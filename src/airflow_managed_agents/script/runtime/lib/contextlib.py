from typing import Any

from ..errors import isinstance_

__all__ = ["suppress"]


class suppress:
    def __init__(self, *exceptions: Any) -> None:
        self._exceptions = exceptions

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: None) -> bool:
        return isinstance_(error, self._exceptions)
