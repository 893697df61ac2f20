"""``raise``, ``except`` and ``with``, for exceptions that travel in a carrier. See ``runtime/errors.py``."""

import ast
from typing import Any

from airflow_managed_agents.script.link import stand_in
from airflow_managed_agents.script.rewrite.step import Step, expression, statements


class Errors(Step):
    def visit_Raise(self, node: ast.Raise) -> Any:
        is_native = isinstance(node.exc, ast.Call) and self._makes_native(node.exc)
        self.generic_visit(node)
        if node.cause:
            cause = self.temporary()
            template = f"raise _wf_errors_carrier(ERROR, ({cause} := CAUSE)) from _wf_errors_carrier({cause})"
            return statements(node, template, ERROR=node.exc, CAUSE=node.cause)
        if node.exc and not is_native:
            node.exc = expression(node, "_wf_errors_carrier(ERROR)", ERROR=node.exc)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        if self._is_native(node.func) and self.script.is_builtin_exception(node.func) and not self._makes_native(node):
            node.func, node.args = expression(node, "_wf_errors_new"), [node.func, *node.args]
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        is_chained = node.attr in ("__cause__", "__context__") and isinstance(node.ctx, ast.Load)
        return expression(node, "_wf_errors_caught(ERROR)", ERROR=node) if is_chained else node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        if node.name:
            node.body[:0] = statements(node, f"{node.name} = _wf_errors_caught({node.name})")
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        if not (ours := [handler for handler in node.handlers if handler.type and not self._is_native(handler.type)]):
            return node
        template = "try: BODY\nexcept _wf_python_BaseException as _wf_error: _wf_errors_note(_wf_error); raise"
        node.body = statements(node.handlers[0], template, BODY=node.body)
        for handler in ours:
            handler.type = expression(handler, "_wf_errors_clause(KIND)", KIND=handler.type)
        return node

    def visit_TryStar(self, node: ast.TryStar) -> Any:
        self.generic_visit(node)
        rest, first = self.temporary(), node.handlers[0]
        clauses = statements(first, f"{rest} = _wf_groups_Unhandled(_wf_error)")
        for handler in node.handlers:
            template = f"if {handler.name or '_wf_error'} := {rest}.take(KIND): BODY"
            clauses += statements(handler, template, KIND=handler.type, BODY=handler.body)
        template = f"try: BODY\nexcept _wf_python_BaseException as _wf_error:\n CLAUSES\n {rest}.raise_the_rest()"
        [made] = statements(first, template, BODY=node.body, CLAUSES=clauses)
        made.orelse, made.finalbody = node.orelse, node.finalbody
        return made

    def visit_With(self, node: ast.With) -> Any:
        for item in self.generic_visit(node).items:
            item.context_expr = expression(node, "_wf_errors_managed(MANAGER)", MANAGER=item.context_expr)
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        """``case ValueError():`` is to match a script's own subclass too."""
        self.generic_visit(node)
        pattern = (node.pattern.pattern if isinstance(node.pattern, ast.MatchAs) else None) or node.pattern
        classes: list[Any] = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
        plain = all(isinstance(each, ast.MatchClass) and not (each.patterns or each.kwd_patterns) for each in classes)
        if not (plain and any(self.script.is_builtin_exception(each.cls) for each in classes)):
            return node
        name = getattr(node.pattern, "name", None) or self.temporary()
        test = f"_wf_errors_isinstance_({name}, (KINDS,))" + " and GUARD" * bool(node.guard)
        node.guard = expression(pattern, test, KINDS=[each.cls for each in classes], GUARD=node.guard)
        node.pattern = ast.copy_location(ast.MatchAs(None, name), pattern)
        return node

    def _is_native(self, kind: ast.expr) -> bool:
        """Whether these are exception classes of Monty's own."""
        if isinstance(kind, ast.Tuple):
            return all(map(self._is_native, kind.elts))
        origin = self.script.origins.get(kind)
        in_module = origin is not None and not origin.startswith("builtins.")
        return (in_module or self.script.is_builtin_exception(kind)) and not stand_in(origin or "")

    def _makes_native(self, call: ast.Call) -> bool:
        text = all(isinstance(a, ast.JoinedStr) or isinstance(getattr(a, "value", None), str) for a in call.args)
        return (
            self.script.is_builtin_exception(call.func) and self._is_native(call.func) and text and len(call.args) < 2
        )
