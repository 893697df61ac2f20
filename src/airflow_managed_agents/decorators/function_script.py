"""Turns a decorated function into a script, line for line. The function itself is never called."""

import ast
import builtins
import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

import airflow_managed_agents.exceptions
from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script.analysis import MODULES, analyse
from airflow_managed_agents.script.source import Script

_MISSING = object()


class FunctionScript:
    """A function's source, checked to use nothing of its module that the sandbox lacks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"@task.agent_workflow needs an `async def`, and {function.__name__} is not one.")
        if hasattr(function, "__wrapped__"):
            raise TypeError(
                f"{function.__name__} has another decorator, which the sandbox would not run. Remove it, or put it "
                "above @task.agent_workflow."
            )
        self.signature = inspect.signature(function)
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.signature.parameters.values()):
            raise TypeError(f"{function.__name__} cannot take *args or **kwargs. Name each input and agent.")
        try:
            lines, self._first_line = inspect.getsourcelines(function)
        except OSError as error:
            raise ScriptError(f"The source of {function.__name__} cannot be read. Define it in a file.") from error
        self._filename = function.__code__.co_filename
        self._body = _body_in_place("".join(lines))
        self._imports: list[str] = []
        script = self.script(self.signature.parameters)
        outside = {*_globals_read(function.__code__), *function.__code__.co_freevars}
        for name, uses in analyse(script.tree).uses.items():
            if name not in outside:
                continue
            value = _global(function, name)
            if statement := _import_of(name, value):
                self._imports.append(statement)
            elif value is not _MISSING or not (hasattr(builtins, name) or name in EXCEPTION_NAMES):
                raise script.error(
                    f"{function.__name__} uses {name!r}, which is not defined in the sandbox where it runs. Pass it "
                    "in as an argument, or define it inside the function. An agent is a keyword-only parameter.",
                    uses[0].lineno,
                )

    def input_names(self, tools: Collection[str], given: Collection[str] | None) -> list[str]:
        """Return the parameters that are not agents. ``given`` is those that have a value, if that is known."""
        names = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and name not in (given or ()):
                if name in tools:
                    continue
                if given is not None and parameter.default is parameter.empty and name not in KNOWN_CONTEXT_KEYS:
                    raise self.script(()).error(
                        f"The parameter {name!r} was given no value, and no tool has that name. The tools are: "
                        f"{', '.join(sorted(tools)) or 'none'}.",
                        None,
                    )
            names.append(name)
        return names

    def script(self, inputs: Collection[str]) -> Script:
        """The parameters that are not ``inputs`` become the script's globals, which is where tools are."""
        names = ", ".join(inputs)
        # The body's indentation is kept, since dedenting would change its multi-line strings.
        lines = [f"async def _wf_main({names}):{self._body}", *self._imports, f"await _wf_main({names})"]
        return Script("\n".join(lines), self._filename, self._first_line, generated=len(lines) - 1).checked()


def _body_in_place(source: str) -> str:
    """Return what follows the signature, with a line break for each line that the decorators and signature take."""
    indented = source[:1].isspace()
    tree = ast.parse(f"if True:\n{source}" if indented else f"\n{source}")
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.AsyncFunctionDef))
    first = definition.body[0]
    line = min(node.lineno for node in [first, *getattr(first, "decorator_list", ())]) - 2
    lines = source.rstrip().split("\n")[line:]
    before = lines[0].encode()[: first.col_offset]
    if before.strip():  # The body shares its line with the signature.
        lines[0] = " " + lines[0].encode()[first.col_offset :].decode()
    return "\n" * line + "\n".join(lines)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    if not code.co_flags & inspect.CO_OPTIMIZED:  # A class's body looks up its own names the same way as globals.
        steps = list(dis.get_instructions(code))
        own = {step.argval for step in steps if step.opname == "STORE_NAME"}
        yield from (step.argval for step in steps if step.opname == "LOAD_NAME" and step.argval not in own)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _global(function: Callable[..., Any], name: str) -> Any:
    for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if free == name:
            try:
                return cell.cell_contents
            except ValueError:  # The enclosing function sets it later.
                return None
    return function.__globals__.get(name, _MISSING)


def _import_of(name: str, value: Any) -> str | None:
    """The statement that gives the sandbox its own equivalent of a global, if it has one."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}" if value.__name__ in MODULES else None
    for exception in EXCEPTION_NAMES:
        if value is getattr(airflow_managed_agents.exceptions, exception):
            return f"{name} = {exception}" if name != exception else "pass"
    for member in (name, getattr(value, "__name__", name)):
        for module in MODULES:
            # None and small numbers are shared, so being the same object would prove nothing.
            if not isinstance(value, int | None) and getattr(sys.modules.get(module), member, None) is value:
                return f"from {module} import {member} as {name}"
    return None
