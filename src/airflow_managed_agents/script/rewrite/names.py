"""Puts the stand-ins of ``runtime/`` in place of the modules' members, built-ins and attributes that need one."""

import ast
import copy
from typing import Any

from airflow_managed_agents.script.analysis import MODULES, NATIVE_MODULES, Analysis
from airflow_managed_agents.script.link import exports, stand_in
from airflow_managed_agents.script.methods import METHODS
from airflow_managed_agents.script.rewrite.classes import MARKER_BASES, descriptor_names
from airflow_managed_agents.script.rewrite.step import Step, expression, statements

#: Anywhere else these are types, which a function cannot stand in for.
_ONLY_WHEN_CALLED = ("builtins.object", "datetime.timedelta")
_NO_EXCEPTIONS = {f"builtins.{kind.__name__}" for kind in (bool, bytes, dict, float, int, list, set, str, tuple)}


class Names(Step):
    def __init__(self, script: Analysis) -> None:
        super().__init__(script)
        self._descriptors = descriptor_names(script)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        made = []
        for alias in () if getattr(node, "module", None) == "__future__" else node.names:
            origin, name = self.script.imported(alias), alias.asname or alias.name
            if linked := self._linked(origin):
                made += statements(node, f"{name} = {linked}")
            elif isinstance(node, ast.ImportFrom) and origin.startswith("json."):  # Its submodules are itself.
                made += statements(node, f"from json import {alias.name}{f' as {name}' if alias.asname else ''}")
            elif self._is_montys(alias, origin):
                made.append(alone := copy.copy(node))
                alone.names = [alias]
        return made or statements(node, "pass")

    visit_ImportFrom = visit_Import

    def _is_montys(self, alias: ast.alias, origin: str) -> bool:
        unused = self.script.is_for_types(alias) or (stand_in(origin) and not self.script.reads(alias))
        return not (unused or origin in MARKER_BASES or origin.removesuffix(".*") in {*MODULES} - NATIVE_MODULES)

    def visit_Call(self, node: ast.Call) -> Any:
        origin = self.script.origins.get(node.func, "")
        self.generic_visit(node)
        if origin in _ONLY_WHEN_CALLED:
            node.func = expression(node, stand_in(origin) or "")
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        origin = self.script.origins.get(node)
        if origin is None or self.script.bindings(node) or self._will_do(node, origin):
            return node
        linked = stand_in(origin) if origin == f"builtins.{node.id}" else self._linked(origin)
        return expression(node, linked) if linked else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        origin, of_module = self.script.origins.get(node, ""), self.script.origins.get(node.value) in MODULES
        if of_module and (linked := self._linked(origin)):
            return expression(node, linked)
        if origin in MODULES:
            return node.value
        self.generic_visit(node)
        if of_module or node not in self.script.parents or not isinstance(node.ctx, ast.Load):
            return node
        if node.attr in self._descriptors:
            return expression(node, f"_wf_attributes_getattr_(OWNER, {node.attr!r})", OWNER=node.value)
        if member := exports("members").get(node.attr):
            return expression(node, f"_wf_attributes_added(OWNER, {node.attr!r}, {member})", OWNER=node.value)
        if (node.attr in METHODS and not self.script.is_called(node)) or self._is_unbound(node):
            return expression(node, f"_wf_attributes_getattr_(OWNER, {node.attr!r})", OWNER=node.value)
        return node

    def _is_unbound(self, node: ast.Attribute) -> bool:
        """As in ``str.lower(text)``."""
        owner = self.script.origins.get(node.value, "").rpartition(".")[2]
        return METHODS.get(node.attr, {}).get(owner) is False

    def _linked(self, origin: str) -> str | None:
        if origin.startswith("builtins."):  # Another name for a built-in.
            return origin.replace("builtins.", "_wf_python_")
        is_native = origin in _ONLY_WHEN_CALLED or (origin.startswith("asyncio.") and not self.script.needs_tasks)
        return None if is_native else stand_in(origin)

    def _will_do(self, node: ast.Name, origin: str) -> bool:
        """Whether Monty's own built-in, which is faster, does the same here."""
        if not (self.script.is_called(node) and isinstance(call := self.script.parents[node], ast.Call)):
            return origin in _ONLY_WHEN_CALLED
        if origin == "builtins.isinstance" and len(call.args) == 2:
            kinds = getattr(call.args[1], "elts", [call.args[1]])
            return _NO_EXCEPTIONS.issuperset(self.script.origins.get(kind) for kind in kinds)
        return origin in ("builtins.enumerate", "builtins.zip") and self.script.is_consumed(call)
