"""Gathers what a decorated function uses from outside itself, and what that uses in turn."""

import ast
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from airflow_managed_agents.decorators.constants import HOLDER, Constants
from airflow_managed_agents.decorators.definitions import CannotTake, Definition, annotations_in, file_of, is_definition
from airflow_managed_agents.decorators.namespace import (
    MISSING,
    NOT_SET_YET,
    Namespace,
    built_in,
    globals_read,
    import_of,
)
from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.script.analysis import MODULES, analyse
from airflow_managed_agents.script.source import Script, excerpt

#: Starts the names that are not the author's.
_OURS = "_wf_dag_"


@dataclass(frozen=True)
class _Use:
    """``user`` reads ``name`` on this line of ``source``."""

    user: str
    name: str
    namespace: Namespace
    source: Script
    line: int

    def error(self, problem: str) -> ScriptError:
        return self.source.error(f"{self.user} uses {self.name!r}, {problem}", self.line)


class Surroundings:
    """
    The statements that a function needs before it in the sandbox, where all names share one module.

    :param script: The function alone.
    :param imported: Its module has run to the end, so a name that is missing will stay so.
    """

    def __init__(self, function: FunctionType, script: Script, parameters: Collection[str], *, imported: bool) -> None:
        self._task, self._parameters, self._imported = function.__name__, parameters, imported
        self._home = Namespace(function.__code__.co_filename, function.__globals__, [function])
        self._constants = Constants(self._name_of)
        self._values: dict[str, Any] = {}
        self._uses: dict[str, _Use] = {}
        self._problems: dict[str, ScriptError] = {}
        self._annotations = list(annotations_in(script.tree))
        self._waits = False
        self.imports: list[str] = []
        self._excerpts: list[str] = []
        self._pending = deque(self._uses_of(function, script))
        #: The uses whose values are being taken in, innermost last.
        self._taking: list[_Use] = []
        while self._pending:
            self._follow(self._pending.popleft())
        _raise_all(list(self._problems.values()))

    @property
    def is_settled(self) -> bool:
        """Whether the function needs only the sandbox's own names, and the module has put no helper in their place."""
        shadowed = (name for name, value in self._values.items() if self._home.get(name) is not value)
        return not (self._excerpts or self._waits or any(isinstance(self._home.get(n), FunctionType) for n in shadowed))

    @property
    def inputs(self) -> dict[str, Any]:
        return {HOLDER: self._constants.data} if self._constants.data else {}

    def statements(self) -> list[str]:
        if not self._excerpts:
            return self.imports
        # The sandbox evaluates no annotation, but its type checker wants each name in one defined.
        named = {node.id for part in self._annotations for node in ast.walk(part) if isinstance(node, ast.Name)}
        types = sorted(name for name in named - {*self._values, *self._parameters} if built_in(name) is MISSING)
        header = [f"from typing import Any as {_OURS}Any"] if types else []
        return [*self.imports, *header, *(f"{name}: {_OURS}Any = None" for name in types), *self._excerpts]

    def check_against(self, tools: Collection[str]) -> None:
        problem = (
            "which is also the name of a tool. To call the tool, make it a keyword-only parameter, else rename it."
        )
        _raise_all([use.error(problem) for name, use in self._uses.items() if name in tools and self._excerpts])

    def _uses_of(self, function: FunctionType, script: Script) -> Iterator[_Use]:
        outside = {*globals_read(function.__code__), *function.__code__.co_freevars}
        lines = {name: uses[0].lineno for name, uses in analyse(script.tree).uses.items()}
        for node in ast.walk(script.tree):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                lines.setdefault(node.target.id, node.lineno)
        return (_Use(self._task, name, self._home, script, line) for name, line in lines.items() if name in outside)

    def _follow(self, use: _Use) -> None:
        value = use.namespace.get(use.name)
        self._taking.append(use)
        try:
            if value is not MISSING and value is not NOT_SET_YET:
                self._take(use.name, value)
            elif not self._imported and (value is NOT_SET_YET or use.name in _assigned(_file_of(use))):
                self._waits = True
            else:
                raise CannotTake(
                    "it is not defined",
                    "Pass it in as an argument, or define it. An agent is a keyword-only parameter",
                )
        except CannotTake as refusal:
            self._problems.setdefault(use.name, use.error(f"which cannot be taken into the sandbox: {refusal}"))
        finally:
            self._taking.pop()

    def _take(self, name: str, value: Any) -> None:
        if self._claim(name, value):
            try:
                self._write(name, value, self._taking[-1])
            except CannotTake:
                del self._values[name]  # So that its next use is told the true reason.
                raise

    def _write(self, name: str, value: Any, use: _Use) -> None:
        if value is built_in(name) and not use.namespace.sets(name):
            return
        if statement := import_of(name, value):
            self.imports.append(statement)
        elif isinstance(value, ModuleType):
            raise CannotTake(
                f"the sandbox has no module {value.__name__}",
                "Import a helper or a constant of your own by its name, with `from`. Do other work in a tool. "
                f"The sandbox has {', '.join(MODULES)}",
            )
        elif name.startswith("__") and name.endswith("__"):
            raise CannotTake("the sandbox has a module of its own", "Copy it into a constant with another name")
        elif is_definition(value) and value is not built_in(_own_name(value)) and name == _own_name(value):
            self._define(Definition(value, use.namespace, self._home.filename))
        elif value is not built_in(name):
            file = _file_of(use)
            line = _assigned(file).get(name) or use.source.place(use.line)[1]
            self._excerpts.append(excerpt(f"{name} = {self._constants.expression(value, name)}", file.filename, line))

    def _claim(self, name: str, value: Any) -> bool:
        """Reserve a name for a value. Return whether that is news."""
        if name in self._parameters:
            raise CannotTake(f"{name!r} is also a parameter of {self._task}, which would take its place", "Rename one")
        if name not in self._values:
            self._values[name], self._uses[name] = value, self._taking[-1]
            return True
        held = self._values[name]
        if held is value or (type(held) is type(value) and type(held) in (str, int, float) and held == value):
            return False
        raise CannotTake(f"{self._uses[name].user} uses another {name!r}, and a script has room for one", "Rename one")

    def _name_of(self, value: Any) -> str:
        name = _own_name(value)
        if value is not built_in(name) and import_of(_OURS + name, value):
            name = _OURS + name
        elif value is not built_in(name) and not is_definition(value):
            raise CannotTake(f"the sandbox has no {value.__qualname__}", "Call it in a function, or use it in a tool")
        self._take(name, value)
        return name

    def _define(self, definition: Definition) -> None:
        for read in definition.reads():
            use = _Use(definition.name, read.name, definition.namespace, definition.file, read.line)
            if read.at_once:
                self._follow(use)
            else:
                self._pending.append(use)
        self._annotations += definition.annotations()
        self._taking.append(replace(self._taking[-1], namespace=definition.namespace))
        try:
            text = definition.text(lambda value: self._constants.expression(value, definition.name))
        finally:
            self._taking.pop()
        place = definition.file.filename, definition.first_line
        self._excerpts.append(excerpt(text, *place, indented=definition.indented))


def _own_name(value: Any) -> str:
    """The name in a function's own statement, which a change to ``__name__`` leaves alone."""
    return str((getattr(value, "__code__", None) and value.__code__.co_name) or value.__name__)


def _file_of(use: _Use) -> Script:
    return file_of(use.namespace.filename, use.namespace.module)


@lru_cache(maxsize=8)
def _assigned(file: Script) -> dict[str, int]:
    """The names that a module's own statements set, each with the line of the last one."""
    lines: dict[str, int] = {}
    pending: list[ast.AST] = [file.tree]
    while pending:
        match node := pending.pop():
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                lines.setdefault(name, node.lineno)
            case ast.alias():
                lines.setdefault(node.asname or node.name.partition(".")[0], node.lineno)
            case ast.Name(name, ast.Store()):
                lines.setdefault(name, node.lineno)
            case ast.comprehension():
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return lines


def _raise_all(errors: list[ScriptError]) -> None:
    if not errors:
        return
    first, *others = errors
    error = ScriptError("\n".join(map(str, errors)), first.line)
    also = [f"Also, at {other.script.where(other.line)}: {other.problem}" for other in others]
    error.script, error.problem = first.script, " ".join([first.problem, *also])
    raise error
