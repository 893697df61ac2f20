"""What Monty's classes lack: decorated methods, ``super()``, and bases that are no classes of a script."""

import ast
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.rewrite.dataclasses import fields_of
from airflow_managed_agents.script.rewrite.step import Step, expression, statements
from airflow_managed_agents.script.scopes import Function

#: These say what kind of class it is. They are gone after this step.
MARKER_BASES = {f"typing.{name}" for name in ("Generic", "NamedTuple", "Protocol", "TypedDict")}
_DESCRIPTORS = {"builtins.classmethod", "builtins.property", "builtins.staticmethod", "functools.cached_property"}


def descriptor_names(script: Analysis) -> set[str]:
    """The methods that only ``runtime/attributes.py`` can bind."""
    decorators = (node for node, origin in script.origins.items() if origin in _DESCRIPTORS)
    return {method.name for node in decorators if isinstance(method := script.parents[node], Function)}


class Classes(Step):
    def __init__(self, script: Analysis) -> None:
        super().__init__(script)
        self._reads_docs = any(getattr(node, "attr", None) == "__doc__" for node in script.nodes)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        origins = self.script.base_origins(self.generic_visit(node))
        if "typing.TypedDict" in origins:
            return statements(node, f"{node.name} = _wf_python_dict")
        if "typing.NamedTuple" in origins:
            names = [ast.unparse(field.target) for field in fields_of(node)]
            make = f"_wf_members_namedtuple({node.name!r}, {names!r}, defaults=[DEFAULTS])"
            return statements(node, f"{node.name} = {make}", DEFAULTS=[f.value for f in fields_of(node) if f.value])
        node.bases = [
            expression(base, "_wf_errors_base_for(BASE)", BASE=base) if self.script.is_builtin_exception(base) else base
            for base in node.bases
            if self.script.origins.get(base.value if isinstance(base, ast.Subscript) else base) not in MARKER_BASES
        ]
        for inner in (each for statement in node.body for each in ast.walk(statement)):
            _mangle(inner, node.name)
        node.body = [made for statement in node.body for made in _in_class(statement)]
        return node

    def visit_FunctionDef(self, node: Function) -> Any:
        if self._reads_docs and (doc := ast.get_docstring(node, clean=False)):
            node.decorator_list.append(expression(node, "_wf_functools_documented(DOC)", DOC=doc))
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not (isinstance(call := node.value, ast.Call) and self.script.origins.get(call.func) == "builtins.super"):
            return node
        method = self.script.function_around(node)
        if not (method and method.args.args and isinstance(owner := self.script.parents[method], ast.ClassDef)):
            return node
        return expression(node, f"_wf_attributes_inherited({owner.name}, {method.args.args[0].arg}, {node.attr!r})")


def _mangle(node: ast.AST, owner: str) -> None:
    """Within a class, ``__name`` is that class's own."""
    for field in ("attr", "id", "name", "arg"):
        if isinstance(name := getattr(node, field, None), str) and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner.lstrip('_')}{name}")


def _in_class(statement: ast.stmt) -> list[ast.stmt]:
    """Monty's classes take neither a decorated method nor ``a = b = value``."""
    if isinstance(statement, ast.Assign) and len(statement.targets) > 1:
        first, *others = map(ast.unparse, statement.targets)
        return statements(
            statement, f"{first} = VALUE; {'; '.join(f'{name} = {first}' for name in others)}", VALUE=statement.value
        )
    if not isinstance(statement, Function):
        return [statement]
    decorators, statement.decorator_list, name = statement.decorator_list, [], statement.name
    applied = [statements(each, f"{name} = DECORATOR({name})", DECORATOR=each)[0] for each in reversed(decorators)]
    return [statement, *applied]
