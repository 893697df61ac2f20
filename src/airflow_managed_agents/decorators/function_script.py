"""Turns a decorated function into a script, line for line. The function itself is never called."""

import ast
import inspect
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType
from typing import Any, cast

from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from airflow_managed_agents.decorators.definitions import file_of
from airflow_managed_agents.decorators.surroundings import Surroundings
from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.script.analysis import analyse
from airflow_managed_agents.script.inputs import Exact
from airflow_managed_agents.script.per_row import ROW
from airflow_managed_agents.script.source import MAIN, Script


class FunctionScript:
    """
    A function's source, checked to use nothing of its module that the sandbox cannot be given.

    :param per_row: It has the parameter ``row``, which ``signature`` leaves out since no Dag gives it.
    """

    def __init__(
        self, function: Callable[..., Any], decorator: str = "@task.agent_workflow", *, per_row: bool = False
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"{decorator} needs an `async def`, and {function.__name__} is not one.")
        if hasattr(function, "__wrapped__"):
            raise TypeError(
                f"{function.__name__} has another decorator, which the sandbox would not run. Remove it, or put it "
                f"above {decorator}."
            )
        parameters = inspect.signature(function).parameters
        if per_row and ROW not in parameters:
            raise TypeError(f"{decorator} gives each row to a parameter named `{ROW}`. Add it to {function.__name__}.")
        self.signature = inspect.Signature([p for p in parameters.values() if not (per_row and p.name == ROW)])
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
            raise TypeError(f"{function.__name__} cannot take *args or **kwargs. Name each input and agent.")
        self._filename, self._first_line = function.__code__.co_filename, function.__code__.co_firstlineno
        lines = file_of(self._filename, function.__globals__).source.split("\n")[self._first_line - 1 :]
        if not any(lines):
            raise ScriptError(f"The source of {function.__name__} cannot be read. Define it in a file.")
        self._body = _body_in_place("".join(inspect.getblock([f"{line}\n" for line in lines])))
        # The type checker knows the global's type but not a parameter's, so it is one only if the function assigns it.
        self._takes_row = per_row
        script = self._script(self.signature.parameters)
        self._takes_row = per_row and _assigns_row(script.tree)
        self._gather = partial(Surroundings, cast(FunctionType, function), script, parameters)
        self._when_defined = self._gather(imported=False)

    def input_names(self, tools: Collection[str], given: Collection[str] | None) -> list[str]:
        """Return the parameters that are not agents. ``given`` is those that have a value, if that is known."""
        names = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and name not in (given or ()):
                if name in tools:
                    continue
                if given is not None and parameter.default is parameter.empty and name not in KNOWN_CONTEXT_KEYS:
                    raise self._script(()).error(
                        f"The parameter {name!r} was given no value, and no tool has that name. The tools are: "
                        f"{', '.join(sorted(tools)) or 'none'}.",
                        None,
                    )
            names.append(name)
        return names

    def program(self, inputs: Collection[str], tools: Collection[str]) -> tuple[Script, dict[str, Any]]:
        """Return the script, and the further inputs that carry its constants."""
        # As in Python, a function sees its module as that stands when it runs.
        around = self._when_defined if self._when_defined.is_settled else self._gather(imported=True)
        around.check_against(tools)
        return self._script(inputs, *around.statements()), {name: Exact(data) for name, data in around.inputs.items()}

    def _script(self, inputs: Collection[str], *statements: str) -> Script:
        """The parameters that are not ``inputs`` become the script's globals, which is where tools are."""
        names = ", ".join(inputs)
        added = "\n".join(["", *statements, f"await _wf_main({names})"])
        # The body's indentation is kept, since dedenting would change its multi-line strings.
        parameters = ", ".join([*inputs, *[f"{ROW}={ROW}"] * self._takes_row])
        source = f"{MAIN}{parameters}):{self._body}{added}"
        return Script(source, self._filename, self._first_line, generated=added.count("\n")).checked()


def _assigns_row(tree: ast.Module) -> bool:
    main = cast(ast.AsyncFunctionDef, tree.body[0])
    is_shared = any(ROW in node.names for node in ast.walk(main) if isinstance(node, ast.Nonlocal))
    return is_shared or len(analyse(tree).bindings(main.args.args[-1])) > 1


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
