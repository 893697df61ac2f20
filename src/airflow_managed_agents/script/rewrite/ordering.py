"""In a script whose objects have an order, comparing and sorting go through ``runtime/ordering.py``."""

import ast
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.rewrite.dataclasses import decorator_of, option
from airflow_managed_agents.script.rewrite.step import Step, expression

_COMPARISONS = {ast.Lt: "less", ast.Gt: "greater", ast.LtE: "at_most", ast.GtE: "at_least"}
_SORTERS = {f"builtins.{name}": f"_wf_ordering_{name}_" for name in ("max", "min", "sorted")}


def _has_an_order(script: Analysis, node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        by_hand = not {"__lt__", "__le__", "__gt__", "__ge__"}.isdisjoint(script.locals_of(node))
        as_value = not {"enum.IntEnum", "enum.StrEnum", "builtins.int", "builtins.str"}.isdisjoint(
            script.base_origins(node)
        )
        return by_hand or as_value or bool(option(decorator_of(script, node), "order"))
    return script.origins.get(node) == "functools.cmp_to_key"


class Ordering(Step):
    def visit_Module(self, node: ast.Module) -> Any:
        return self.generic_visit(node) if any(_has_an_order(self.script, each) for each in self.script.nodes) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) > 1 or (function := _COMPARISONS.get(type(node.ops[0]))) is None:
            return node
        return expression(node, f"_wf_ordering_{function}(A, B)", A=node.left, B=node.comparators[0])

    def visit_Name(self, node: ast.Name) -> Any:
        return expression(node, name) if (name := _SORTERS.get(self.script.origins.get(node, ""))) else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if node.attr != "sort" or not isinstance(node.ctx, ast.Load):
            return node
        return expression(node, "_wf_attributes_added(OWNER, 'sort', _wf_ordering_sort)", OWNER=node.value)
