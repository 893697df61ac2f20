from ..calls import Coroutine
from ..tasks import Future

__all__ = ["isawaitable", "iscoroutine"]


def iscoroutine(obj: object) -> bool:
    return type(obj) is Coroutine


def isawaitable(obj: object) -> bool:
    return iscoroutine(obj) or isinstance(obj, Future)
