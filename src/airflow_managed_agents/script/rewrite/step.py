"""What the steps of a rewrite share."""

import ast
import itertools
from collections.abc import Iterable
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.findings import Finding, place_of


class Step(ast.NodeTransformer):
    """``script`` knows the nodes of the tree as the author wrote it, and none that a step has made."""

    def __init__(self, script: Analysis) -> None:
        self.script = script
        self._numbers = itertools.count()

    def temporary(self) -> str:
        return f"_wf_{type(self).__name__}_{next(self._numbers)}"

    def generic_visit(self, node: Any) -> Any:
        return super().generic_visit(node)


def statements(at: Any, template: str, **parts: Any) -> list[Any]:
    """
    Parse ``template``, on the line of ``at``, and put each part in place of the name that it is given under.

    A part is a node, a list of statements or of arguments, or a constant.
    """
    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return list(_Filler(parts).visit(tree).body)


def expression(at: Any, template: str, **parts: Any) -> Any:
    return statements(at, f"({template},)", **parts)[0].value.elts[0]


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Expr(self, node: ast.Expr) -> Any:
        part = self._parts.get(getattr(node.value, "id", ""))
        return part if isinstance(part, list) else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        part = self._parts.get(node.id, node)
        return part if isinstance(part, ast.AST | list) else ast.copy_location(ast.Constant(part), node)


class Refusals(Step):
    """Puts an error that no script can catch in place of what the sandbox lacks."""

    def __init__(self, script: Analysis, findings: Iterable[Finding]) -> None:
        super().__init__(script)
        self._messages = {finding.lack: finding.message for finding in findings}

    def visit(self, node: ast.AST) -> Any:
        if not self._messages:
            return node
        if not isinstance(node, ast.expr | ast.stmt) or (message := self._messages.get(place_of(node))) is None:
            return self.generic_visit(node)
        make = expression if isinstance(node, ast.expr) else statements
        return make(node, f"_wf_host_refuse(MESSAGE, {node.lineno})", MESSAGE=message)
