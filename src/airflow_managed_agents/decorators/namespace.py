"""What the names in a function of the Dag mean outside the sandbox, and which of them the sandbox has too."""

import builtins
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import airflow_managed_agents.exceptions
from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script.analysis import MODULES

MISSING = object()
#: A variable of an enclosing function that has no value so far.
NOT_SET_YET = object()


class Namespace:
    """A module's globals, behind the variables that these functions close over."""

    def __init__(self, filename: str, module: dict[str, Any], functions: Iterable[FunctionType]) -> None:
        self.filename, self.module = filename, module
        self._cells = {
            name: cell
            for function in functions
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        }

    def sets(self, name: str) -> bool:
        return name in self._cells or name in self.module

    def get(self, name: str) -> Any:
        if name in self._cells:
            try:
                return self._cells[name].cell_contents
            except ValueError:
                return NOT_SET_YET
        return self.module.get(name, built_in(name))


def built_in(name: str) -> Any:
    """What a script has under this name with no import."""
    return getattr(airflow_managed_agents.exceptions if name in EXCEPTION_NAMES else builtins, name, MISSING)


def globals_read(code: CodeType) -> Iterator[str]:
    steps = list(dis.get_instructions(code))
    yield from (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    if not code.co_flags & inspect.CO_OPTIMIZED:  # A class's body looks up its own names the same way as globals.
        own = {step.argval for step in steps if step.opname == "STORE_NAME"}
        yield from (step.argval for step in steps if step.opname == "LOAD_NAME" and step.argval not in own)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from globals_read(constant)


def import_of(name: str, value: Any) -> str | None:
    """The statement that gives the sandbox its own equivalent of a global, if it has one."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}" if value.__name__ in MODULES else None
    for exception in EXCEPTION_NAMES:
        if value is built_in(exception):
            return f"{name} = {exception}" if name != exception else "pass"
    for member in (name, str(getattr(value, "__name__", name))):
        for module in MODULES:
            # None and small numbers are shared, so being the same object would prove nothing.
            if not isinstance(value, int | None) and getattr(sys.modules.get(module), member, None) is value:
                return f"from {module} import {member} as {name}"
    return None
