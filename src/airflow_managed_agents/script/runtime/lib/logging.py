"""Writes to the task's log, which has its own format. As in a task, the level starts at INFO."""

from functools import partial
from typing import Any

from .. import host

__all__ = [
    "CRITICAL",
    "DEBUG",
    "ERROR",
    "INFO",
    "WARNING",
    "Logger",
    "basicConfig",
    "critical",
    "debug",
    "error",
    "exception",
    "getLogger",
    "info",
    "log",
    "warning",
]

DEBUG = 10
INFO = 20
WARNING = 30
ERROR = 40
CRITICAL = 50
_LEVELS = {"DEBUG": DEBUG, "INFO": INFO, "WARNING": WARNING, "ERROR": ERROR, "CRITICAL": CRITICAL}


class Logger:
    def __init__(self, name: str, level: int = 0) -> None:
        self.name, self.level = name, level
        self.debug, self.info, self.warning, self.error, self.critical = [
            partial(self.log, number) for number in _LEVELS.values()
        ]
        self.exception = self.error

    def setLevel(self, level: Any) -> None:
        self.level = _LEVELS.get(level, level)

    def getEffectiveLevel(self) -> int:
        return self.level or _root.level

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.getEffectiveLevel()

    def log(self, level: int, msg: object, *args: Any, **ignored: Any) -> None:
        if not self.isEnabledFor(level):
            return
        try:
            text = str(msg) % (args[0] if len(args) == 1 and isinstance(args[0], dict) else args) if args else str(msg)
        except (TypeError, ValueError, KeyError):  # A wrong format never ends a program.
            text = f"{msg} {args}"
        host.log(level, text)


_root = Logger("root", INFO)
_loggers = {"root": _root}
debug = _root.debug
info = _root.info
warning = _root.warning
error = _root.error
exception = _root.exception
critical = _root.critical
log = _root.log


def getLogger(name: str | None = None) -> Logger:
    return _loggers.setdefault(name or "root", Logger(name or "root"))


def basicConfig(*, level: Any = None, **ignored: Any) -> None:
    _root.setLevel(level or _root.level)
