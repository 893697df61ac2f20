"""Before Python 3.12, an f-string cannot hold just any expression, so one that holds quotes becomes a ``join``."""

import ast
from typing import Any

from airflow_managed_agents.script.rewrite.step import Step, expression

_CONVERSIONS = {
    ord("s"): "_wf_python_str(VALUE)",
    ord("r"): "_wf_python_repr(VALUE)",
    ord("a"): "_wf_builtins_ascii(VALUE)",
}


class Strings(Step):
    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        fields = [each.value for each in ast.walk(node) if isinstance(each, ast.FormattedValue)]
        inside = (inner for field in fields for inner in ast.walk(field))
        return self._joined(node) if any(map(_has_quotes, inside)) else node

    def _joined(self, node: Any) -> Any:
        return expression(node, "''.join([PIECES])", PIECES=[self._piece(piece) for piece in node.values])

    def _piece(self, piece: ast.expr) -> Any:
        if not isinstance(piece, ast.FormattedValue):
            return piece
        value = expression(piece, _CONVERSIONS.get(piece.conversion, "VALUE"), VALUE=self.visit(piece.value))
        spec = self._joined(piece.format_spec) if piece.format_spec else ""
        return expression(piece, "_wf_python_format(VALUE, SPEC)", VALUE=value, SPEC=spec)


def _has_quotes(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes))
