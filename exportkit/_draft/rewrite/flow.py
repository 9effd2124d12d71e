"""Which variables some statements read, assign and write into, and where they may jump.

A variable is *live* at a point if later code may read the value that it has there.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

# The functions and methods that may return their input or a view of it.
_MAY_ALIAS = {
    *("bfloat16", "bool", "double", "float", "half", "int", "long", "to", "type", "type_as"),
    *("contiguous", "cpu", "cuda", "detach", "expand", "expand_as", "flatten", "movedim", "narrow"),
    *("permute", "reshape", "reshape_as", "select", "squeeze", "t", "transpose", "unflatten"),
    *("unsqueeze", "view", "view_as", "as_tensor", "chunk", "split", "unbind", "dropout"),
}


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them in the order of the source, except inside inner scopes."""
    for node in nodes:
        yield node
        if not isinstance(node, (*FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            yield from walk(ast.iter_child_nodes(node))


def head(statement: ast.stmt) -> list[ast.AST]:
    """The parts of a statement that are not in one of its blocks."""
    blocks = (ast.stmt, ast.ExceptHandler, ast.match_case)
    return [node for node in ast.iter_child_nodes(statement) if not isinstance(node, blocks)]


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    return [node.arg for node in walk([function.args]) if isinstance(node, ast.arg)]


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    """The variables that get a value, in order."""
    names = []
    for node in walk(nodes):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name):
                names.append(name)
    return list(dict.fromkeys(names))


def read(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that are read, here or from an inner scope."""
    names: set[str] = set()
    for node in walk(nodes):
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                body = node.body if isinstance(node.body, list) else [node.body]
                names |= read([node.args]) | (read(body) - {*parameters(node), *assigned(body)})
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                own = assigned(each.target for each in node.generators)
                names |= read(ast.iter_child_nodes(node)).difference(own)
                names |= read([node.generators[0].iter])
    return names


class Liveness:
    """The live variables at the start of some statements, and after each statement in them."""

    def __init__(self, statements: Sequence[ast.stmt], at_end: Iterable[str] = ()) -> None:
        self.after: dict[ast.stmt, frozenset[str]] = {}
        self._at_break = self._at_continue = live = frozenset(at_end)
        self.at_start = self._block(statements, live)

    def _block(self, statements: Sequence[ast.stmt], live: frozenset[str]) -> frozenset[str]:
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live)
        return live

    def _before(self, node: ast.stmt, live: frozenset[str]) -> frozenset[str]:
        match node:
            case ast.Return() | ast.Raise():
                return frozenset(read([node]))
            case ast.Break():
                return self._at_break
            case ast.Continue():
                return self._at_continue
            case ast.If(test, body, orelse):
                return self._block(body, live) | self._block(orelse, live) | read([test])
            case ast.While() | ast.For():
                return self._loop(node, live)
            case ast.With(items, body):
                return self._block(body, live) | read(items)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()) | ast.FunctionDef():
                return live.difference(assigned([node])) | read([node])
        # In `try` or `match`, any part may run after any other.
        live |= read([node])
        self.after.update((each, live) for each in walk([node]) if isinstance(each, ast.stmt))
        return live

    def _loop(self, node: ast.While | ast.For, live: frozenset[str]) -> frozenset[str]:
        is_while = isinstance(node, ast.While)
        top = self._block(node.orelse, live) | (read(head(node)) if is_while else set())
        outer = self._at_break, self._at_continue
        for _ in range(2):  # The second round sees what the first made live at the top.
            self._at_break, self._at_continue = live, top
            top |= self._block(node.body, top).difference(assigned(head(node)))
        self._at_break, self._at_continue = outer
        return top | read(head(node))


def jumps(nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    """Each `break` and `continue` that leaves the nodes."""
    found: list[ast.stmt] = []
    for node in nodes:
        if isinstance(node, ast.Break | ast.Continue):
            found.append(node)
        elif not isinstance(node, FUNCTIONS):
            found += jumps(node.orelse if isinstance(node, LOOPS) else ast.iter_child_nodes(node))
    return found


def returns(nodes: Iterable[ast.AST]) -> list[ast.Return]:
    return [node for node in walk(nodes) if isinstance(node, ast.Return)]


def ends(block: Sequence[ast.stmt]) -> bool:
    """Whether a block never runs on into the statements after it."""
    match block:
        case [*_, ast.Return() | ast.Raise() | ast.Break() | ast.Continue()]:
            return True
        case [*_, ast.If(_, body, orelse)]:
            return ends(body) and ends(orelse)
    return False


def written(node: ast.AST) -> ast.expr | None:
    """What a node may change in place, such as `out` for `out[mask] = 0` or `out.add_(1)`."""
    match node:
        case ast.AugAssign(target) | (ast.Subscript(ctx=ast.Store()) as target):
            return _viewed(target)
        case ast.Attribute(ctx=ast.Store()):
            return node
        case ast.Call(ast.Attribute(owner, name), args) if _is_in_place(name):
            is_function = ast.unparse(owner).partition(".")[0] in ("torch", "nn", "F")
            return _viewed(args[0] if is_function and args else owner)
    return None


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _viewed(value: ast.expr) -> ast.expr:
    """The tensor of which an expression may be a view, or else the expression itself."""
    match value:
        case ast.Subscript(owner) | ast.Attribute(owner, "T" | "mT" | "data"):
            return _viewed(owner)
        case ast.Call(ast.Attribute(ast.Name("torch" | "F"), name), [first, *_]):
            return _viewed(first) if name in _MAY_ALIAS else value
        case ast.Call(ast.Attribute(owner, name)) if name in _MAY_ALIAS or _is_in_place(name):
            return _viewed(owner)
    return value


def is_new(value: ast.expr | None) -> bool:
    """Whether an expression looks as if it gives a tensor that shares no memory with another."""
    if isinstance(value, ast.IfExp):
        return is_new(value.body) and is_new(value.orelse)
    computes = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Constant)
    return value is not None and isinstance(_viewed(value), computes)


def sources(value: ast.expr) -> set[str]:
    """The variables whose memory the value of an expression may share."""
    match _viewed(value):
        case ast.Name(name):
            return {name}
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            return {name for part in parts for name in sources(part)}
        case ast.IfExp(_, body, orelse):
            return sources(body) | sources(orelse)
    return set()


def values_of(name: str, nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The expressions that a variable is set to. An unpacked one counts for all its targets."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
                yield from (value for target, value in pairs if name in assigned([target]))
            case ast.Assign(targets, value) if name in assigned(targets):
                yield value
            case ast.AnnAssign(ast.Name(target), _, ast.expr() as value) if target == name:
                yield value
            case ast.For(target, value) if name in assigned([target]):
                yield ast.Subscript(value, ast.Constant(0))
