"""Enums. A class of Monty's cannot be iterated over or indexed, so those uses of one go to its members."""

import ast
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.rewrite.step import Step, expression, statements


def is_enum(script: Analysis, node: ast.AST | None) -> bool:
    return isinstance(node, ast.ClassDef) and any(origin.startswith("enum.") for origin in script.base_origins(node))


class Enums(Step):
    def __init__(self, script: Analysis) -> None:
        super().__init__(script)
        self._has_enums = any(is_enum(script, node) for node in script.nodes)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        self.generic_visit(node)
        if not is_enum(self.script, node):
            return node
        node.bases = [
            expression(base, "_wf_enum_LikeItsValue")
            if self.script.origins.get(base, "").startswith("builtins.")
            else base
            for base in node.bases
        ]
        assignments = [each for each in node.body if isinstance(each, ast.Assign | ast.AnnAssign) and each.value]
        targets = [
            target
            for each in assignments
            for target in (each.targets if isinstance(each, ast.Assign) else [each.target])
        ]
        names = [name for name in map(ast.unparse, targets) if not name.startswith("_")]
        return [node, *statements(node, f"_wf_enum_with_members({node.name}, {names!r})")]

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if self._has_enums and node.args and self.script.origins.get(node.func) == "json.dumps":
            node.args[0] = expression(node, "_wf_enum_with_values(DATA)", DATA=node.args[0])
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if not self._is_an_enum_class(node):
            return node
        match parent := self.script.parents[node]:
            case ast.Subscript(value=owner) if owner is node:
                return expression(node, "ENUM.__members__", ENUM=node)
            case ast.Call(function) if function is not node:
                iterates = self.script.origins.get(function) not in (None, "builtins.isinstance", "builtins.issubclass")
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
                iterates = container is node
            case _:
                iterates = isinstance(parent, ast.Starred) or getattr(parent, "iter", None) is node
        return expression(node, "ENUM._wf_members", ENUM=node) if iterates else node

    def _is_an_enum_class(self, node: ast.Name) -> bool:
        if node not in self.script.parents or not isinstance(node.ctx, ast.Load):
            return False
        method = self.script.function_around(node) if node.id == "cls" else None
        return is_enum(self.script, self.script.parents[method] if method else self.script.class_behind(node))
