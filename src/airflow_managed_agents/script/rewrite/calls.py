"""Calls of tools, coroutines that might never be awaited, and the script's result. See ``runtime/calls.py``."""

import ast
import re
from collections.abc import Collection
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.rewrite.step import Step, expression

#: The repr of a coroutine that was used as a value, with the line that made it.
STRAY_COROUTINE = re.compile(r"<coroutine (?:object _wf_(?:line_(\d+)|\w+)>|external_future\()")


class Calls(Step):
    def __init__(self, script: Analysis, tools: Collection[str]) -> None:
        super().__init__(script)
        self._tools, self._tracked_lines = tools, set[int]()
        self._ask_now, self._ask_later = (
            ("_wf_tasks_ask", "_wf_tasks_ask_later") if script.needs_tasks else ("_wf_host_ask", "_wf_calls_ask_later")
        )
        self._async_names = {node.name for node in script.nodes if isinstance(node, ast.AsyncFunctionDef)}
        self._awaited, self._results = script.awaited, script.results  # Both are found before the tree changes.

    def definitions(self) -> str:
        """What the rewritten script needs besides the runtime."""
        ask = self._ask_now if self.script.needs_tasks else self._ask_later  # A function of the host is no value.
        tools = [f"{name} = _wf_calls_as_function({name!r}, {ask})\n" for name in sorted(self._tools)]
        lines = [
            f"async def _wf_line_{line}(call): return await _wf_calls_start({line}, call)\n"
            for line in sorted(self._tracked_lines)
        ]
        return "".join(tools + lines)

    def visit(self, node: ast.AST) -> Any:
        made = super().visit(node)
        if node not in self._results:
            return made
        made = expression(node, "_wf_ending_result(VALUE)", VALUE=made)
        return expression(node, "_wf_tasks_flushed(VALUE)", VALUE=made) if self.script.needs_tasks else made

    def visit_Await(self, node: ast.Await) -> ast.AST:
        if not self.script.can_cancel and (fan_out := self._fan_out(node.value)):
            node.value = fan_out
            template = "_wf_tasks_outside(VALUE)"
        elif self._is_of_tool(node.value):
            node.value = self._ask(self._ask_now, self.generic_visit(node.value))
            return node
        else:
            template = "_wf_tasks_awaitable(VALUE)"
            self.generic_visit(node)
        if self.script.needs_tasks:
            node.value = expression(node, template, VALUE=node.value)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        is_of_tool, may_be_dropped = self._is_of_tool(node), self._may_be_dropped(node)
        makes_task = self.script.origins.get(node.func) in ("asyncio.create_task", "asyncio.ensure_future")
        self.generic_visit(node)
        if is_of_tool and not may_be_dropped:
            return self._ask(self._ask_later, node)
        if makes_task:
            return expression(node, "_wf_ending_task(LINE, CALL)", LINE=node.lineno, CALL=node)
        if not may_be_dropped:
            return node
        self._tracked_lines.add(line := node.lineno)
        return expression(node, f"_wf_calls_track({line}, _wf_line_{line}, CALL)", CALL=node)

    def _is_of_tool(self, node: ast.expr) -> bool:
        function = getattr(node, "func", None)
        return isinstance(function, ast.Name) and function.id in self._tools and not self.script.bindings(function)

    def _may_be_dropped(self, call: ast.Call) -> bool:
        """Whether it may make a coroutine that nothing awaits."""
        function, script, awaited = call.func, self.script, call in self._awaited
        if function not in script.parents or function in script.origins:
            return script.origins.get(function) in ("asyncio.wait", "asyncio.wait_for") and not awaited
        if isinstance(function, ast.Attribute):
            return function.attr in self._async_names and not awaited
        if self._is_of_tool(call) or script.only(function, ast.AsyncFunctionDef):
            return not awaited
        return not (script.only(function, ast.FunctionDef) or script.only(function, ast.ClassDef))

    def _ask(self, ask: str, call: ast.Call) -> Any:
        keywords = ast.Dict([k.arg and ast.Constant(k.arg) for k in call.keywords], [k.value for k in call.keywords])  # type: ignore[misc]
        tool, args = ast.unparse(call.func), ast.Tuple(call.args)
        return expression(call, f"{ask}({tool!r}, {call.lineno}, ARGS, KEYWORDS)", ARGS=args, KEYWORDS=keywords)

    def _fan_out(self, node: ast.expr) -> Any:
        """Rewrite ``gather(*[tool(...) for ...])``, if that is what this is and its keywords are written out."""
        match node:
            case ast.Call(gather, [ast.Starred(ast.ListComp(ast.Call() as call) as rows)], []) if (
                self.script.origins.get(gather) == "asyncio.gather"
                and self._is_of_tool(call)
                and all(names := tuple(keyword.arg for keyword in call.keywords))
            ):
                rows.elt = ast.Tuple([*call.args, *(keyword.value for keyword in call.keywords)])
                fan_out = f"_wf_calls_fan_out({ast.unparse(call.func)!r}, {call.lineno}, {names!r}, ROWS)"
                return expression(node, f"_wf_calls_joined({fan_out})", ROWS=self.generic_visit(rows))
        return None
