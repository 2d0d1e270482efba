"""Reduce a plugin's source to what counts in a run id: no comments, formatting or unreachable definitions.

Any change to what `find_reachable_statements` or `serialize_ast` returns changes the ids of existing plugin runs.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

# These look up definitions by computed names, which makes every definition reachable.
_DYNAMIC_LOOKUPS = {"globals", "vars", "eval", "exec", "import_module", "__subclasses__", "getmembers"}


def find_reachable_statements(name: str, sources: dict[str, str]) -> dict[str, list[ast.stmt]]:
    """Return, by module path, the top-level statements that can affect `name`. Identifiers match across modules."""
    bodies = {path: [node for node in ast.parse(text).body if not _is_inert(node)] for path, text in sources.items()}
    statements = [node for body in bodies.values() for node in body]
    defined = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used, reachable = {name}, set()
    while added := [node for node in statements if node not in reachable and _is_reachable(node, used, defined)]:
        reachable.update(added)
        used.update(identifier for node in added for identifier in iter_identifiers(node))
        used.update(alias.name for node in statements for alias in _get_aliases(node) if alias.asname in used)
    for node in reachable:
        if isinstance(node, ast.Import | ast.ImportFrom) and not used & _DYNAMIC_LOOKUPS:
            node.names = [alias for alias in node.names if _is_alias_used(alias, used)]
    return {path: nodes for path, body in bodies.items() if (nodes := [node for node in body if node in reachable])}


def serialize_ast(node: Any) -> Any:
    """Convert `node` to JSON types. Unlike that of `ast.dump`, the result is the same in every Python version."""
    if isinstance(node, dict):
        return {path: serialize_ast(body) for path, body in node.items()}
    if isinstance(node, list):
        return [serialize_ast(item) for item in node if not _is_inert(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: serialize_ast(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def iter_imports(tree: ast.AST, package: Sequence[str] = ()) -> Iterator[list[str]]:
    """Yield each imported dotted name as a list of parts. Relative imports start from `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*prefix, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def has_dynamic_import(tree: ast.AST) -> bool:
    return not {"import_module", "__import__"}.isdisjoint(iter_identifiers(tree))


def iter_identifiers(node: ast.AST) -> Iterator[str]:
    """Yield every name that `node` may look up. An import statement itself looks up none."""
    for child in ast.walk(node):
        if isinstance(child, ast.Name | ast.Attribute):
            yield child.id if isinstance(child, ast.Name) else child.attr
        elif isinstance(child, ast.Constant) and isinstance(child.value, str) and child.value.isidentifier():
            yield child.value
        elif isinstance(child, ast.alias) and child not in getattr(node, "names", ()):  # an import inside a function
            yield child.name
        elif isinstance(child, ast.Call) and ast.unparse(child.func) == "getattr":  # a computed name may be any
            yield from ("globals" for name in child.args[1:2] if isinstance(name, ast.JoinedStr | ast.BinOp))


def _is_inert(node: object) -> bool:
    """Return whether `node` is a docstring, `pass` or an `if __name__ == "__main__"` block."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _get_aliases(node: ast.stmt) -> list[ast.alias]:
    return node.names if isinstance(node, ast.Import | ast.ImportFrom) else []


def _is_alias_used(alias: ast.alias, used: set[str]) -> bool:
    return alias.name == "*" or (alias.asname or alias.name.partition(".")[0]) in used


def _is_reachable(node: ast.stmt, used: set[str], defined: set[str]) -> bool:
    """Return whether `node` binds a name in `used` or may have side effects, as by calling a name in `defined`."""
    if used & _DYNAMIC_LOOKUPS:
        return True
    if aliases := _get_aliases(node):
        return any(_is_alias_used(alias, used) for alias in aliases)
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        is_registered = any(defined.intersection(iter_identifiers(decorator)) for decorator in node.decorator_list)
        return node.name in used or is_registered
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        called = {name for call in ast.walk(node) if isinstance(call, ast.Call) for name in iter_identifiers(call.func)}
        return bool(called & defined) or any(not isinstance(item, ast.Name) or item.id in used for item in targets)
    return True
