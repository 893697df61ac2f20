"""
What Monty's classes lack: decorated methods, ``super()``, inherited fields, and bases that are no classes of a script.
"""

import ast
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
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
    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        self.generic_visit(node)
        origins = [
            self.script.origins.get(getattr(base, "value", base) if isinstance(base, ast.Subscript) else base)
            for base in node.bases
        ]
        if "typing.TypedDict" in origins or any("typing.TypedDict" in self._markers(base) for base in node.bases):
            return statements(node, f"{node.name} = _wf_python_dict")
        if "typing.NamedTuple" in origins:
            names, defaults = (
                [ast.unparse(f.target) for f in _fields(node)],
                [f.value for f in _fields(node) if f.value],
            )
            make = f"_wf_members_namedtuple({node.name!r}, {names!r}, defaults=[DEFAULTS])"
            return statements(node, f"{node.name} = {make}", DEFAULTS=defaults)
        if self._is_dataclass(node):
            self._inherit_fields(node)
        node.bases = [
            expression(base, "_wf_errors_base_for(BASE)", BASE=base) if self.script.is_builtin_exception(base) else base
            for base, origin in zip(node.bases, origins, strict=True)
            if origin not in MARKER_BASES
        ]
        node.body = [made for statement in node.body for made in _undecorated(statement)]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not (isinstance(call := node.value, ast.Call) and self.script.origins.get(call.func) == "builtins.super"):
            return node
        method = self.script.function_around(node)
        if not (method and method.args.args and isinstance(owner := self.script.parents[method], ast.ClassDef)):
            return node
        return expression(node, f"_wf_attributes_inherited({owner.name}, {method.args.args[0].arg}, {node.attr!r})")

    def visit_Call(self, node: ast.Call) -> Any:
        if self.script.origins.get(node.func) == "dataclasses.dataclass":  # That one changes only the memory taken.
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "slots"]
        return self.generic_visit(node)

    def _class_behind(self, base: ast.expr) -> ast.ClassDef | None:
        bindings = self.script.bindings(base) if isinstance(base, ast.Name) and base in self.script.parents else []
        return bindings[0] if len(bindings) == 1 and isinstance(bindings[0], ast.ClassDef) else None

    def _markers(self, base: ast.expr) -> set[str | None]:
        """The origins of a base's own bases, all the way up."""
        above = owner.bases if (owner := self._class_behind(base)) and owner.lineno < base.lineno else []
        return {marker for each in above for marker in (self.script.origins.get(each), *self._markers(each))}

    def _is_dataclass(self, node: ast.ClassDef) -> bool:
        decorators = (getattr(decorator, "func", decorator) for decorator in node.decorator_list)
        return "dataclasses.dataclass" in map(self.script.origins.get, decorators)

    def _inherit_fields(self, node: ast.ClassDef) -> None:
        """Monty's dataclass sees only the class's own fields."""
        bases = [base for base in map(self._class_behind, node.bases) if base and self._is_dataclass(base)]
        fields = {ast.unparse(f.target): f for owner in (*reversed(bases), node) for f in _fields(owner)}
        if bases:
            node.body = [*fields.values(), *(each for each in node.body if not isinstance(each, ast.AnnAssign))]


def _fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]


def _undecorated(statement: ast.stmt) -> list[ast.stmt]:
    if not isinstance(statement, Function):
        return [statement]
    decorators, statement.decorator_list, name = statement.decorator_list, [], statement.name
    applied = [statements(each, f"{name} = DECORATOR({name})", DECORATOR=each)[0] for each in reversed(decorators)]
    return [statement, *applied]
