"""
Exceptions that Monty cannot make: those of a new class, and built-in ones with arguments other than one string.

A script holds such an exception as an ordinary object, an :class:`Error`. What is raised in its place is a *carrier*: a
built-in exception, so that the right ``except`` clauses match. Monty copies an exception as it travels, so a carrier
names its object in its text. The host reads that text too, if nothing catches it.
"""

import builtins
from typing import Any

_carried: dict[str, "Error"] = {}
_bases: dict[str, Any] = {}
#: The exception that the ``except`` clauses are being tried on.
_in_flight: list[Any] = [None]


class Error:
    _carrier: Any = Exception
    _text: str | None = None
    args: tuple[Any, ...] = ()
    __cause__: Any = None
    __context__: Any = None

    def __init_subclass__(cls) -> None:
        for base in cls.__mro__:  # As in `class Bad(AppError, ValueError)`.
            if issubclass(kind := getattr(base, "_carrier", BaseException), cls._carrier):
                cls._carrier = kind

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        error = object.__new__(cls)
        error.args = args
        return error

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __str__(self) -> str:
        if len(self.args) == 1:
            return repr(self.args[0]) if self._carrier is KeyError else str(self.args[0])
        return str(self.args) if self.args else ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.args))})"

    def _to_report(self) -> Any:
        """The exception that the task fails with, if this one is not caught."""
        return self


class AgentError(Error):
    def __init__(self, *args: Any) -> None:
        self.args = args
        self.reason = str(self).partition(":")[0]


class AgentRejected(AgentError):
    """The host raises these three as their carriers, which a sandbox has no other use for."""

    _carrier = IsADirectoryError


class AgentFailed(AgentError):
    _carrier = NotADirectoryError


class CancelledError(Error):
    _carrier = KeyboardInterrupt


def carrier(error: Any, *cause: Any) -> Any:
    """What to raise for ``raise error``, or for ``raise error from cause``."""
    if isinstance(error, type) and issubclass(error, Error):
        error = error()
    if not isinstance(error, Error):
        return error
    if cause:
        error.__cause__ = cause[0]
    if error._text is None:
        reported = error._to_report()
        error._text = f"{reported}\0{len(_carried)}\0{type(reported).__name__}"
        _carried[error._text] = error
    return error._carrier(error._text)


def caught(error: Any) -> Any:
    """What the script sees of an exception that was raised."""
    if not isinstance(error, BaseException):
        return error
    if error.args and error.args[0] in _carried:
        return _carried[error.args[0]]
    for kind in (AgentRejected, AgentFailed, CancelledError):
        if type(error) is kind._carrier:
            return kind(*error.args)
    return error


def base_for(kind: Any) -> Any:
    """The class to inherit from, in place of a built-in exception."""
    if not issubclass(kind, BaseException):
        return kind
    if kind.__name__ not in _bases:
        _bases[kind.__name__] = type(kind.__name__, (Error,), {"_carrier": kind})
    return _bases[kind.__name__]


def new(kind: Any, *args: Any) -> Any:
    """Make a built-in exception, with any arguments."""
    return kind(*args) if len(args) == 1 and type(args[0]) is str else base_for(kind)(*args)


def issubclass_(kind: Any, wanted: Any) -> bool:
    return builtins.issubclass(kind, wanted) or (issubclass(kind, Error) and issubclass(kind._carrier, wanted))


def isinstance_(value: Any, wanted: Any) -> bool:
    return builtins.isinstance(value, wanted) or (isinstance(value, Error) and isinstance(value._carrier(), wanted))


def note(error: BaseException) -> None:
    _in_flight[0] = caught(error)


def clause(wanted: Any) -> Any:
    """The type for an ``except`` clause that is to catch the noted exception only if it is a ``wanted``."""
    return BaseException if isinstance_(_in_flight[0], wanted) else ()


class Managed:
    """Shows a script's context manager the exception that the script would see."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: None) -> Any:
        return self._manager.__exit__(*exit_arguments(error))


def managed(manager: Any) -> Any:
    return Managed(manager) if hasattr(manager, "__exit__") else manager  # Monty's own show no methods.


def exit_arguments(error: BaseException | None) -> tuple[Any, Any, None]:
    return (None, None, None) if error is None else (type(caught(error)), caught(error), None)
