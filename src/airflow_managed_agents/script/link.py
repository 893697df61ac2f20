"""
Gathers the definitions in ``runtime/`` that a script uses, and those that they use.

The sandbox has one namespace, so ``caught`` of ``errors.py`` is known there as ``_wf_errors_caught``, and the built-in
``len``, which a script may rebind, as ``_wf_python_len``. No tool or input may have such a name.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from airflow_managed_agents.script.scopes import Function, Scopes, bound_name

PREFIX = "_wf_"
_RUNTIME = files(__package__) / "runtime"
_FILES = {
    path.name.removesuffix(".py"): path
    for folder in (_RUNTIME, _RUNTIME / "lib")
    for path in folder.iterdir()
    if path.name.endswith(".py") and path.name not in ("__init__.py", "host.py")
}
#: The modules of the standard library that have stand-ins.
LIBRARY = frozenset(path.name.removesuffix(".py") for path in (_RUNTIME / "lib").iterdir()) & _FILES.keys()


@dataclass
class _File:
    #: By linked name: its source, and the linked names that it uses.
    definitions: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    #: The linked name of each name in ``__all__``.
    exports: dict[str, str] = field(default_factory=dict)


def exports(stem: str) -> dict[str, str]:
    return _read(stem).exports


def stand_in(origin: str) -> str | None:
    """The linked name of what stands in for a member of the standard library, such as ``re.sub``."""
    module, _, name = origin.partition(".")
    return exports(module).get(name) if module in LIBRARY else None


def link(names: Iterable[str]) -> tuple[str, set[str]]:
    """Return the source that defines these linked names, and every name that it needed. The host has the rest."""
    needed, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += _read(stem).definitions.get(name, ("", []))[1] if (stem := _stem(name)) in _FILES else []
    parts = [f"{name} = {name.removeprefix('_wf_python_')}" for name in sorted(needed) if _stem(name) == "python"]
    for stem in sorted(_FILES.keys() & map(_stem, needed), key=lambda stem: (_depth(stem), stem)):
        parts += [source for name, (source, _) in _read(stem).definitions.items() if name in needed]
    return "\n".join(parts), needed


def _stem(name: str) -> str:
    return name.removeprefix(PREFIX).partition("_")[0]


@cache
def _depth(stem: str) -> int:
    """More than that of each file that it uses."""
    used = {_stem(name) for _, needs in _read(stem).definitions.values() for name in needs}
    return 1 + max(map(_depth, used - {stem} & _FILES.keys()), default=0)


def linked_names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id.startswith(PREFIX)]


@cache
def _read(stem: str) -> _File:
    tree = ast.parse(_FILES[stem].read_text("utf-8"))
    renamer, file = _Renamer(stem, scopes := Scopes(tree)), _File()
    names = {
        name: renamer.linked(node) for node in scopes.nodes if (name := bound_name(node)) and scopes.is_global(node)
    }
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name("__all__")], listed):
                file.exports = {name: names[name] for name in ast.literal_eval(listed)}
            case ast.Import([alias]) | ast.ImportFrom(level=0, names=[alias]):
                alias.asname = names[alias.asname or alias.name]
                file.definitions[alias.asname] = ast.unparse(statement), []
            case ast.ImportFrom(module=module, level=0):
                for name in (alias.name for alias in statement.names):
                    file.definitions[names[name]] = f"from {module} import {name} as {names[name]}", []
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
                file.definitions[names[name]] = _source(renamer.visit(statement))
            case ast.Assign([ast.Tuple(targets)]):
                first, *others = [names[ast.unparse(target)] for target in targets]
                file.definitions[first] = _source(renamer.visit(statement))
                file.definitions.update(dict.fromkeys(others, ("", [first])))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                statement.name = names[name]
                file.definitions[names[name]] = _source(renamer.visit(statement))
            case ast.ClassDef(name):  # It keeps its name, which scripts see.
                source, needs = _source(renamer.visit(statement))
                file.definitions[names[name]] = f"{source}\n{names[name]} = {name}", needs
    return file


def _source(statement: ast.stmt) -> tuple[str, list[str]]:
    return ast.unparse(statement), linked_names(statement)


class _Renamer(ast.NodeTransformer):
    """Gives globals their linked names, and drops annotations and docstrings."""

    def __init__(self, stem: str, scopes: Scopes) -> None:
        self._stem, self._scopes = stem, scopes

    def linked(self, node: ast.AST) -> str:
        """The linked name of the global that this node binds or reads."""
        binder = next(iter(self._scopes.bindings(node)), None)
        if isinstance(binder, ast.alias) and (origin := self._scopes.imported(binder)).startswith("."):
            return PREFIX + "_".join(origin.split(".")[-2:])
        name = node.id if isinstance(node, ast.Name) else bound_name(node)
        return f"{PREFIX}{self._stem if binder else 'python'}_{name}"

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self.linked(node), node.ctx) if self._scopes.is_global(node) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        stem = {".host": "host", "builtins": "python"}.get(self._scopes.origins.get(node.value, ""))
        return ast.Name(f"{PREFIX}{stem}_{node.attr}", node.ctx) if stem else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and self.generic_visit(ast.Assign([node.target], node.value, lineno=node.lineno))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, Function):
            node.returns = None
        if isinstance(node, Function | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
        return super().generic_visit(node)
