"""Finds the source of a plain function or class, and the names that it needs."""

import __future__

import ast
import dataclasses
import functools
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from enum import Enum, EnumType
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from airflow_managed_agents.decorators.namespace import MISSING, Namespace, globals_read
from airflow_managed_agents.exceptions import AgentFailed
from airflow_managed_agents.script.source import Script, python_text

_Node = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_CACHED = type(functools.cache(len))
_DECORATORS = (functools.cache, functools.lru_cache, dataclasses.dataclass)
_HOMES_OF_BASES = ("builtins", "enum", AgentFailed.__module__)
_PLAIN_CLASS = "Use a dataclass or a plain class, or a dict"


class CannotTake(Exception):
    """A value that the sandbox cannot be given."""

    def __init__(self, reason: str, fix: str = "Pass it in as an argument") -> None:
        super().__init__(f"{reason}. {fix}.")


class Read(NamedTuple):
    """``at_once``: the definition itself needs the name, and not only a later call."""

    name: str
    line: int
    at_once: bool


def is_definition(value: Any) -> bool:
    return isinstance(value, FunctionType | type | _CACHED)


def file_of(filename: str, module: dict[str, Any]) -> Script:
    """A module's whole source, which is empty if it cannot be read."""
    try:
        return Script(python_text(filename), filename)
    except (OSError, SyntaxError, UnicodeError):  # Such as a notebook's cell.
        return Script("".join(linecache.getlines(filename, module)), filename)


class Definition:
    """
    A ``def`` or a ``class`` statement.

    :param user: Where the code that uses it is.
    :param home: The decorated function's file, which is the author's own even in an installed package.
    """

    def __init__(self, value: Any, user: Namespace, home: str) -> None:
        self._value = value = value.__wrapped__ if isinstance(value, _CACHED) else value
        self.namespace = _namespace_of(value, user)
        if self.namespace.filename != home and _is_installed(self.namespace.filename):
            raise CannotTake(f"it comes from {value.__module__}, which the sandbox lacks", "Use it in a tool")
        self.file = file_of(self.namespace.filename, self.namespace.module)
        self._node = node = _class_node(value, self.file) if isinstance(value, type) else _def_node(value, self.file)
        self.name, self.first_line, self.indented = node.name, _first_line(node), node.col_offset > 0
        for decorator in node.decorator_list:
            if not any(self._meaning(getattr(decorator, "func", decorator)) is known for known in _DECORATORS):
                raise CannotTake(f"it has the decorator @{ast.unparse(decorator).partition('(')[0]}", "Use a plain one")
        evaluated = self._attributes(node) if isinstance(node, ast.ClassDef) else _defaults(node, value)
        #: Defaults and class attributes that the sandbox might work out differently, with the values that they have.
        self._fixed = [(code, held) for code, held in evaluated if not self._says(code, held)]

    def reads(self) -> list[Read]:
        module = ast.Module([self._node], [])
        try:
            code = compile(module, self.file.filename, "exec", __future__.annotations.compiler_flag, dont_inherit=True)
        except SyntaxError:
            raise CannotTake("it sets a variable of the function around it", "Return the value instead") from None
        outside, nodes = set(globals_read(code)), list(ast.walk(self._node))
        skipped = {inner for part in [*dict(self._fixed), *annotations_in(self._node)] for inner in ast.walk(part)}
        bodies = [node.body for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)]
        statements = [part for body in bodies for part in (body if isinstance(body, list) else [body])]
        later = {inner for part in statements for inner in ast.walk(part)}
        names = [node for node in nodes if isinstance(node, ast.Name) and node.id in outside and node not in skipped]
        return sorted((Read(node.id, node.lineno, node not in later) for node in names), key=lambda read: read.line)

    def annotations(self) -> Iterator[ast.expr]:
        return annotations_in(self._node)

    def text(self, expression: Callable[[Any], str]) -> str:
        """The statement, line for line. ``expression`` writes a value that is to be fixed."""
        lines = [line.encode() for line in self.file.source.split("\n")[self.first_line - 1 : self._node.end_lineno]]
        for code, held in sorted(self._fixed, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
            first, last = code.lineno - self.first_line, (code.end_lineno or 0) - self.first_line
            new = expression(held) if first == last else "(" + expression(held) + "\n" * (last - first) + ")"
            whole = lines[first][: code.col_offset] + new.encode() + lines[last][code.end_col_offset :]
            lines[first : last + 1] = whole.split(b"\n")
        return b"\n".join(lines).decode()

    def _meaning(self, code: ast.expr) -> Any:
        if isinstance(code, ast.Attribute):
            return getattr(self._meaning(code.value), code.attr, MISSING)
        return self.namespace.get(code.id) if isinstance(code, ast.Name) else MISSING

    def _says(self, code: ast.expr, value: Any) -> bool:
        if isinstance(code, ast.Name):
            return self._meaning(code) is value and not (isinstance(self._value, type) and code.id in dir(self._value))
        try:
            return isinstance(code, ast.Lambda) or repr(ast.literal_eval(code)) == repr(value)
        except (ValueError, TypeError):
            return False

    def _attributes(self, node: ast.ClassDef) -> Iterator[tuple[ast.expr, Any]]:
        own = vars(self._value)
        fields = own.get("__dataclass_fields__", {})
        for statement in node.body:
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    for method in _functions_in(own.get(statement.name)):
                        if method.__code__.co_firstlineno == _first_line(statement):
                            yield from _defaults(statement, method)
                case ast.AnnAssign(ast.Name(name), _, ast.Call(called, [], options)) if (
                    name in fields and self._meaning(called) is dataclasses.field
                ):
                    given = {option.arg: option.value for option in options}
                    yield from (
                        (given[n], getattr(fields[name], n)) for n in ("default", "default_factory") if n in given
                    )
                case ast.Assign([ast.Name(name)], code) | ast.AnnAssign(ast.Name(name), _, ast.expr() as code) if (
                    name in own.get("_member_map_", ())
                ):  # Of an enum.
                    yield code, own["_member_map_"][name].value
                case ast.Assign([ast.Name(name)], code) | ast.AnnAssign(ast.Name(name), _, ast.expr() as code):
                    # A name that starts with two underscores is stored behind its class's.
                    stored = name if name in own else f"_{node.name.lstrip('_')}{name}"
                    yield code, fields[name].default if name in fields else own.get(stored)
                case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                    pass
                case _:
                    raise CannotTake(
                        f"line {statement.lineno} of its class is neither a method nor an attribute", "Move that out"
                    )


def annotations_in(tree: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield annotation


def _defaults(node: ast.FunctionDef | ast.AsyncFunctionDef, function: Any) -> Iterator[tuple[ast.expr, Any]]:
    yield from zip(node.args.defaults, function.__defaults__ or (), strict=False)
    for parameter, code in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        if code:
            yield code, function.__kwdefaults__[parameter.arg]


def _functions_in(member: Any) -> list[FunctionType]:
    """The functions behind a member of a class, such as a property's."""
    behind = [member, *(getattr(member, name, None) for name in ("__func__", "fget", "fset", "default_factory"))]
    return [function for function in behind if isinstance(function, FunctionType)]


def _namespace_of(value: Any, user: Namespace) -> Namespace:
    if not isinstance(value, type):
        if hasattr(value, "__wrapped__"):
            raise CannotTake("it has a decorator", "Use a plain function")
        return Namespace(value.__code__.co_filename, value.__globals__, [value])
    members = [*vars(value).values(), *vars(value).get("__dataclass_fields__", {}).values()]
    # What the dataclass decorator wrote closes over names of its own.
    functions = [f for member in members for f in _functions_in(member)]
    if value.__module__ == user.module.get("__name__"):
        filename, module = user.filename, user.module
    else:
        module = getattr(sys.modules.get(value.__module__), "__dict__", {})
        filename = module.get("__file__") or "<built in>"
    return Namespace(filename, module, [f for f in functions if f.__code__.co_filename == filename])


def _is_installed(filename: str) -> bool:
    path = Path(filename)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or filename.startswith(("<frozen", "<built in")) or path.is_relative_to(_standard_library())


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _first_line(node: _Node) -> int:
    return min(part.lineno for part in [node, *node.decorator_list])


@functools.lru_cache(maxsize=8)
def _statements(file: Script) -> dict[str, list[_Node]]:
    """A file's functions and classes, by qualified name."""
    found: dict[str, list[_Node]] = {}
    pending: list[tuple[str, ast.AST]] = [("", file.tree)]
    while pending:
        prefix, node = pending.pop()
        if isinstance(node, _Node):
            found.setdefault(prefix + node.name, []).append(node)
            prefix += node.name + ("." if isinstance(node, ast.ClassDef) else ".<locals>.")
        pending += [(prefix, child) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return found


def _def_node(function: FunctionType, file: Script) -> _Node:
    code = function.__code__
    if code.co_name == "<lambda>":
        raise CannotTake("it is a lambda", "Write it with def")
    for node in _statements(file).get(code.co_qualname, ()):
        if _first_line(node) == code.co_firstlineno:
            return node
    raise CannotTake("its source cannot be read", "Define it in a file")


def _class_node(kind: type, file: Script) -> _Node:
    is_ordinary = issubclass(kind, BaseException | Enum)  # The sandbox has their bases.
    for base in (each for each in kind.__mro__[1:-1] if not (is_ordinary and each.__module__ in _HOMES_OF_BASES)):
        if base.__module__ != kind.__module__ and _is_installed(
            getattr(sys.modules.get(base.__module__), "__file__", None) or "<built in>"
        ):
            raise CannotTake(f"it is based on {base.__module__}.{base.__name__}, which the sandbox lacks", _PLAIN_CLASS)
    if type(kind) not in (type, EnumType):
        raise CannotTake(f"it has the metaclass {type(kind).__name__}", _PLAIN_CLASS)
    nodes = [node for node in _statements(file).get(kind.__qualname__, ()) if isinstance(node, ast.ClassDef)]
    if len(nodes) > 1:
        raise CannotTake("its file defines two classes of that name", "Rename one")
    if not nodes:
        raise CannotTake("no class statement in a file defines it", _PLAIN_CLASS)
    return nodes[0]
