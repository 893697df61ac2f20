"""Statements that Monty's parser refuses, spelled out in those that it takes."""

import ast
from typing import Any

from airflow_managed_agents.script.rewrite.step import Step, expression, statements

_ASYNC_WITH = """
{manager} = MANAGER
{target} = await {manager}.__aenter__()
try:
    BODY
except _wf_python_BaseException as _wf_error:
    {manager}, {failed} = None, {manager}
    if not await {failed}.__aexit__(*_wf_errors_exit_arguments(_wf_error)):
        raise
finally:
    if {manager} is not None:
        await {manager}.__aexit__(None, None, None)
"""
_ASYNC_FOR = """
{iterator} = ITEMS.__aiter__()
while {item} := await _wf_iterators_advance({iterator}):
    TARGET = {item}[0]
    BODY
"""


class Statements(Step):
    def visit_AsyncWith(self, node: ast.AsyncWith) -> Any:
        body = self.generic_visit(node).body
        for item in reversed(node.items):
            names = {"manager": self.temporary(), "failed": self.temporary()}
            template = _ASYNC_WITH.format(**names, target="TARGET" if item.optional_vars else names["failed"])
            body = statements(node, template, MANAGER=item.context_expr, TARGET=item.optional_vars, BODY=body)
        return body

    def visit_AsyncFor(self, node: ast.AsyncFor) -> Any:
        self.generic_visit(node)
        template = _ASYNC_FOR.format(iterator=self.temporary(), item=self.temporary())
        made = statements(node, template, ITEMS=node.iter, TARGET=node.target, BODY=node.body)
        made[-1].orelse = node.orelse
        return made

    def visit_Delete(self, node: ast.Delete) -> Any:
        return [made for target in self.generic_visit(node).targets for made in self._delete(target)]

    def visit_TypeAlias(self, node: Any) -> Any:
        return statements(node, f"{node.name.id} = None")

    def _delete(self, target: ast.expr) -> list[ast.stmt]:
        match target:
            case ast.Tuple(targets) | ast.List(targets):
                return [made for each in targets for made in self._delete(each)]
            case ast.Subscript(container, key):
                if isinstance(key, ast.Slice):
                    key = expression(key, "_wf_python_slice(A, B, C)", A=key.lower, B=key.upper, C=key.step)
                return statements(target, "_wf_attributes_delete(CONTAINER, KEY)", CONTAINER=container, KEY=key)
        return statements(target, "TARGET = None", TARGET=target)
