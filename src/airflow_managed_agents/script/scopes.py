"""What each name in a syntax tree refers to, by Python's rules of scope."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
#: Other names for one thing.
_SYNONYMS = {
    "asyncio.TimeoutError": "builtins.TimeoutError",
    "asyncio.exceptions": "asyncio",
    "builtins.IOError": "builtins.OSError",
    "json.decoder": "json",
}


class Scopes:
    """
    Annotations are left out, since the sandbox never evaluates them.

    :param given: The global names that are set from outside, and so are no built-ins.
    """

    def __init__(self, tree: ast.Module, given: Collection[str] = ()) -> None:
        self.tree, self._given = tree, given
        self.nodes: list[ast.AST] = []
        self.parents: dict[ast.AST, ast.AST] = {}
        self._scopes: dict[ast.AST, ast.AST] = {}
        self._declared: dict[tuple[ast.AST, str], ast.AST] = {}
        self._assigned: set[tuple[ast.AST, str]] = set()
        binders = [(node, name) for node in self._walk() if (name := bound_name(node))]
        self._assigned.update((self._binding_scope(node), name) for node, name in binders)
        #: The nodes that bind each name of each scope, and those that read it.
        self._bindings: defaultdict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        self._reads: defaultdict[tuple[ast.AST, str], list[ast.Name]] = defaultdict(list)
        for node, name in binders:
            self._bindings[self._variable(name, self._binding_scope(node))].append(node)
        #: The dotted name of what each expression certainly stands for, such as ``asyncio.gather`` or ``builtins.len``.
        self.origins: dict[ast.AST, str] = {}
        for node in reversed(self.nodes):  # An attribute comes before its owner.
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._reads[self._variable_of(node)].append(node)
            if origin := self._origin(node):
                self.origins[node] = _SYNONYMS.get(origin, origin)

    @property
    def uses(self) -> dict[str, list[ast.Name]]:
        """Every name that the tree reads."""
        found: dict[str, list[ast.Name]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                found.setdefault(node.id, []).append(node)
        return found

    @property
    def free_names(self) -> dict[str, list[ast.Name]]:
        """The global names that the tree reads and nowhere sets."""
        free = {name: [use for use in uses if not self.bindings(use)] for name, uses in self.uses.items()}
        return {name: uses for name, uses in free.items() if uses}

    @property
    def bound_names(self) -> set[str]:
        return {name for _, name in self._assigned}

    def bindings(self, node: ast.AST) -> list[ast.AST]:
        """The nodes that bind the variable which this node reads or binds."""
        return self._bindings.get(self._variable_of(node), [])

    def reads(self, node: ast.AST) -> list[ast.Name]:
        return self._reads.get(self._variable_of(node), [])

    def is_global(self, node: ast.AST) -> bool:
        return self._variable_of(node)[0] is self.tree

    def locals_of(self, scope: ast.AST) -> list[str]:
        return [name for owner, name in self._bindings if owner is scope]

    def ancestors(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each node above this one, innermost first, with its child on the way there."""
        while parent := self.parents.get(node):
            yield parent, node
            node = parent

    def imported(self, alias: ast.alias) -> str:
        """The dotted name of what an import binds."""
        if isinstance(statement := self.parents[alias], ast.ImportFrom):
            module = "." * bool(statement.level) + (statement.module or "")
            name = f"{_SYNONYMS.get(module, module)}.{alias.name}".replace("..", ".")
        else:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
        return _SYNONYMS.get(name, name)

    def _origin(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and node.value in self.origins:
            return f"{self.origins[node.value]}.{node.attr}"
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
            return None
        if not (bindings := self.bindings(node)):
            return None if node.id in self._given else f"{self._module_with(node.id)}.{node.id}"
        if isinstance(bindings[0], ast.alias):
            origins = {self.imported(each) if isinstance(each, ast.alias) else None for each in bindings}
            return origins.pop() if len(origins) == 1 else None
        return None

    def _module_with(self, name: str) -> str:
        """Where a name that the tree does not bind comes from."""
        return "builtins"

    def _walk(self) -> Iterator[ast.AST]:
        self._scopes[self.tree] = self.tree
        pending: list[ast.AST] = [self.tree]
        while pending:
            self.nodes.append(node := pending.pop())
            yield node
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._declared.update(dict.fromkeys([(self._scopes[node], name) for name in node.names], node))
            annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
            children = [
                child
                for child in ast.iter_child_nodes(node)
                if child not in annotations and not isinstance(child, ast.expr_context)
            ]
            for child in children:
                self.parents[child], self._scopes[child] = node, self._scope_for(child, node)
            pending += reversed(children)

    def _scope_for(self, child: ast.AST, node: ast.AST) -> ast.AST:
        if isinstance(child, ast.arg):
            return self.parents[node]
        if isinstance(node, Function | ast.ClassDef):
            return node if isinstance(child, ast.stmt) else self._scopes[node]
        if isinstance(node, Comprehension) or (isinstance(node, ast.Lambda) and child is node.body):
            return node
        if isinstance(node, ast.comprehension) and child is node.iter:
            whole = self.parents[node]
            return self._scopes[whole] if isinstance(whole, Comprehension) and node is whole.generators[0] else whole
        return self._scopes[node]

    def _binding_scope(self, node: ast.AST) -> ast.AST:
        scope, parent = self._scopes[node], self.parents[node]
        while isinstance(parent, ast.NamedExpr) and node is parent.target and isinstance(scope, Comprehension):
            scope = self._scopes[scope]
        return scope

    def _variable_of(self, node: ast.AST) -> tuple[ast.AST, str]:
        return self._variable(node.id if isinstance(node, ast.Name) else bound_name(node) or "", self._scopes[node])

    def _variable(self, name: str, start: ast.AST) -> tuple[ast.AST, str]:
        scope = start
        while scope is not self.tree and not isinstance(declared := self._declared.get((scope, name)), ast.Global):
            if (scope, name) in self._assigned and not declared and (scope is start or not _is_class(scope)):
                return scope, name
            scope = self._scopes[scope]
        return self.tree, name


def _is_class(scope: ast.AST) -> bool:
    return isinstance(scope, ast.ClassDef)


def bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name():
            return None if isinstance(node.ctx, ast.Load) else node.id
        case ast.arg():
            return node.arg
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.MatchMapping():
            return node.rest
    # Functions, classes, `except ... as`, captures in patterns and type parameters.
    own = getattr(node, "name", None)
    return own if isinstance(own, str) else None


def within(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a node, but not into the functions and classes that it defines."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Function | ast.Lambda | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
