"""Generator expressions that do no more than they are asked for, and ``async for`` in a comprehension."""

import ast
from typing import Any

from airflow_managed_agents.script.rewrite.step import Step, expression

_SEARCHES = {
    "builtins.any": ("_wf_python_bool(FOUND)", "ELEMENT"),
    "builtins.all": ("not FOUND", "not ELEMENT"),
    "builtins.next": ("_wf_iterators_first(FOUND, DEFAULT)", None),
}


class Comprehensions(Step):
    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        if node.is_async:
            node.iter, node.is_async = expression(node.iter, "await _wf_iterators_drained(ITEMS)", ITEMS=node.iter), 0
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Attribute(owner, "extend"), [ast.GeneratorExp()]):
                template = "_wf_attributes_added(OWNER, 'extend', _wf_iterators_extend)"
                node.func = expression(node, template, OWNER=owner)
        search = _SEARCHES.get(self.script.origins.get(node.func, ""))
        if not (search and node.args and isinstance(generator := node.args[0], ast.GeneratorExp)):
            return self.generic_visit(node)
        # As a list comprehension it keeps its scope, so `any((found := ...) for ...)` still sets `found`.
        (template, wanted), name, clauses = search, self.temporary(), self.generic_visit(generator).generators
        found = expression(node, f"[1 for {name} in [_wf_iterators_Search(ITEMS)]]", ITEMS=clauses[0].iter)
        clauses[0].iter = expression(node, name)
        for clause in clauses[1:]:
            clause.iter = expression(node, f"_wf_iterators_Search(ITEMS, {name})", ITEMS=clause.iter)
        if wanted:
            clauses[-1].ifs.append(expression(node, wanted, ELEMENT=generator.elt))
        else:
            found.elt = generator.elt
        clauses[-1].ifs.append(expression(node, f"{name}.stop()"))
        found.generators += clauses
        return expression(node, template, FOUND=found, DEFAULT=[self.visit(default) for default in node.args[1:]])

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        self.generic_visit(node)
        if self.script.is_consumed(node) or self._needs_its_scope(node):
            return ast.copy_location(ast.ListComp(node.elt, node.generators), node)
        made, wrap = node.elt, "STEP"
        for clause in reversed(node.generators):
            step = expression(node, "[ELEMENT for TARGET in [_wf_item]]", ELEMENT=made, TARGET=clause.target)
            step.generators[0].ifs = clause.ifs
            made = expression(
                node, f"_wf_iterators_lazily(ITEMS, lambda _wf_item: {wrap})", ITEMS=clause.iter, STEP=step
            )
            wrap = "_wf_iterators_lazily(STEP, _wf_python_iter)"
        return made

    def _needs_its_scope(self, node: ast.GeneratorExp) -> bool:
        """A lambda can neither await nor set a name outside itself."""
        inside = set(ast.walk(node))
        targets = [each.target for each in inside if isinstance(each, ast.NamedExpr) and each in self.script.parents]
        awaits = any(isinstance(each, ast.Await) for each in inside.difference(ast.walk(node.generators[0].iter)))
        return awaits or any(not inside.issuperset(self.script.reads(target)) for target in targets)
