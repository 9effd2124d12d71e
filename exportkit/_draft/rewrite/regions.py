"""Moving statements into the inner functions that `torch.cond`, `while_loop` and `scan` take.

Such a function may not change a variable or a tensor outside it, and may not return a tensor that
it was given. So it takes and returns the variables that it sets, and copies where it must.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.snippet import Snippet
from exportkit._draft.rewrite.sorts import Dependence, Sort

_WIDTH = 88
_CHANGE_A_CONTAINER = ("append", "extend", "insert", "pop", "remove", "update", "setdefault")


class MovedBlocks:
    """The blocks of one statement, which are about to become inner functions.

    Making it raises `NoRewriteError` if they cannot.

    Attributes:
        changed: The variables that the blocks set or write into, in order.
        shared: Those of them whose tensors are written in place while other code may hold them.
            The new value must be copied back into the old tensor.
    """

    def __init__(self, editor: Editor, statement: ast.stmt, blocks: Sequence[Snippet]) -> None:
        self._editor, self._statement = editor, statement
        self._origin = editor.code.origin(statement)
        nodes = [node for block in blocks for node in block.body]
        self._refuse_side_effects(nodes)
        written = [name for block in blocks for name in self._written(block)]
        self.changed = list(dict.fromkeys([*flow.assigned(nodes), *written]))
        self._refuse_closures()
        self.shared = [name for name in dict.fromkeys(written) if not self._is_private(name)]
        for name in self.shared:
            if any(flow.values_of(name, flow.walk(nodes))):
                raise NoRewriteError(f"it writes into `{name}`, which other code may also hold")
        for block in blocks if self.shared else ():
            writes = (n for n in flow.walk(block.body) if isinstance(n, ast.stmt | ast.Call))
            editor.unproved.update({block.origin(n): 1 for n in writes if _writes(n)})

    def _refuse_side_effects(self, nodes: Sequence[ast.stmt]) -> None:
        own = flow.assigned(nodes)
        for node in flow.walk(nodes):
            match node:
                case ast.Yield() | ast.YieldFrom() | ast.Await() | ast.Name("super") | ast.Try():
                    raise NoRewriteError("it uses `yield`, `await`, `try` or `super()`")
                case ast.Call(ast.Attribute(owner, name)) if name in _CHANGE_A_CONTAINER:
                    if ast.unparse(owner) not in own:
                        raise NoRewriteError(f"it changes `{ast.unparse(owner)}` with `{name}`")
            target = flow.written(node)
            if isinstance(target, ast.Attribute):
                raise NoRewriteError(f"it changes `{ast.unparse(target)}`")
        self._editor.refuse_inside_try(self._statement)

    def _refuse_closures(self) -> None:
        """Other scopes would no longer see a variable that an inner function sets."""
        for node in flow.walk(self._editor.scope(self._statement).body):
            names: Iterable[str] = ()
            if isinstance(node, ast.Global | ast.Nonlocal):
                names = node.names
            elif isinstance(node, ast.FunctionDef) and node.name not in self._editor.helpers:
                names = () if node.name in self.changed else flow.read([node])
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
                names = flow.read([node.value])
            if both := sorted(set(names).intersection(self.changed)):
                raise NoRewriteError(f"it sets `{both[0]}`, which another scope uses")

    def _written(self, block: Snippet) -> list[str]:
        """The variables into whose tensors from before the block it may write."""
        names, own = [], set[str]()
        for statement in block.body:
            nodes = list(flow.walk([statement]))
            for target in filter(None, map(flow.written, nodes)):
                if not isinstance(target, ast.Name):
                    continue
                name, sort = target.id, self._editor.sorts.of(target)
                values = flow.values_of(name, flow.walk(block.body))
                if sort.is_tensor and not all(map(flow.is_new, values)):
                    raise NoRewriteError(f"it writes into `{name}`, a view of another tensor")
                if name not in own and sort is Sort.OTHER:
                    raise NoRewriteError(f"it changes `{name}`, which is not a tensor")
                if sort.is_tensor and name not in own and self._is_older(name):
                    names.append(name)
            if isinstance(statement, ast.Assign):
                own.update(flow.assigned([statement]))
        return list(dict.fromkeys(names))

    def _is_older(self, name: str) -> bool:
        is_local = name in flow.assigned(self._editor.scope(self._statement).body)
        return not is_local or self._editor.is_set_before(name, self._statement)

    def _is_private(self, name: str) -> bool:
        """Whether the variable is the only way to reach its tensor."""
        scope = self._editor.scope(self._statement)
        if scope.name in self._editor.helpers:  # The rewrite that added it has made the copies.
            return True
        nodes = [n for n in flow.walk(scope.body) if n is not self._statement]
        values = list(flow.values_of(name, nodes))
        is_given = name in flow.parameters(scope) and not any(
            isinstance(each, ast.Assign) and name in flow.assigned([each])
            for each in scope.body
            if each.lineno < self._statement.lineno
        )
        if is_given or not values or not all(map(flow.is_new, values)):
            return False
        others = (n for n in nodes if isinstance(n, ast.Assign) and flow.assigned([n]) != [name])
        return not any(name in flow.sources(each.value) for each in others)

    def function(
        self, name: str, parameters: str, block: Snippet, results: Sequence[str], form: str = "{}"
    ) -> Snippet:
        """The definition of a function that runs `block`, and then returns the variables `results`.

        Args:
            form: The returned expression, with `{}` for the results.
        """
        editor, origin = self._editor, self._origin
        block = self._without_writes(block)
        block = block.edited(
            {
                node: text
                for statement in flow.returns(block.body)
                if (node := statement.value) and (text := self._returned(block, statement, node))
            }
        )
        if results:
            new = _new_variables(block.body)
            texts = [self._copied(each, each in new) for each in results]
            block = _returning(block, origin, form.format(", ".join(texts)))
        return Snippet.of(origin, "") + editor.block(origin, f"def {name}({parameters}):", block)

    def keeping_shapes(self, body: Snippet, carried: Sequence[str], is_wanted: bool) -> Snippet:
        """If `is_wanted`, have the tensors `carried` end `body` with the shapes that they had.

        Inside its control flow, torch forgets which sizes of two tensors are equal.
        """
        editor, before, after = self._editor, [], []
        for name in flow.assigned(body.body) if is_wanted else ():
            is_flag = name in editor.added
            if name in carried and not is_flag and editor.sorts.of_variable(name).is_tensor:
                shape = editor.new_name(f"{name}_shape")
                before.append(f"{shape} = {name}.shape")
                after.append(f"{name} = {name}.reshape({shape})")
        return Snippet.of(self._origin, *before) + body + Snippet.of(self._origin, *after)

    def _without_writes(self, block: Snippet) -> Snippet:
        edits, copies = {}, []
        for name in self._written(block):
            writes = [n for n in flow.walk(block.body) if getattr(flow.written(n), "id", 0) == name]
            simple = [n for n in writes if isinstance(n, ast.AugAssign) and flow.assigned([n])]
            if simple != writes or self._editor.style is Style.COPYING:
                copies.append(f"{name} = {name}.clone()")
                continue
            for node in simple:
                edits[node] = f"{name} = {ast.unparse(ast.BinOp(node.target, node.op, node.value))}"
        return Snippet.of(self._origin, *copies) + block.edited(edits)

    def _returned(self, block: Snippet, statement: ast.Return, value: ast.expr) -> str | None:
        """Other source for what the user's own `return` gives, if that needs copies."""
        earlier = block.siblings(statement)
        new = _new_variables(earlier[: earlier.index(statement)])
        edits = {}
        for leaf in _leaves(value):
            shared = flow.sources(leaf)
            is_new = flow.is_new(leaf) or (bool(shared) and shared <= new)
            new -= shared
            is_call = isinstance(leaf, ast.Call) and leaf is value  # It may give a tuple.
            if self._editor.sorts.of(leaf).is_tensor and not (is_call and flow.is_new(leaf)):
                edits[leaf] = block.atom(leaf) + suffix if (suffix := self._copy(is_new)) else ""
        edits = {leaf: text for leaf, text in edits.items() if text}
        if not edits:
            return None
        edited = block.edited(edits)
        index = flow.returns(block.body).index(statement)
        return edited.text(flow.returns(edited.body)[index].value or value)

    def _copied(self, name: str, is_new: bool) -> str:
        return name + self._copy(is_new) if self._editor.sorts.of_variable(name).is_tensor else name

    def _copy(self, is_new: bool) -> str:
        if self._editor.style is Style.COPYING:
            return ".clone(memory_format=torch.contiguous_format)"
        return "" if is_new else ".clone()"

    def require_traceable(self, names: Iterable[str], *allowed: Sort) -> None:
        """Refuse results that are neither tensors nor of the `allowed` sorts."""
        for name in names:
            sort = self._editor.sorts.of_variable(name)
            if not sort.is_tensor and sort not in allowed:
                raise NoRewriteError(f"it sets `{name}`, which is not a tensor")
            if sort is Sort.INT:
                self._editor.traced[name] = Dependence.DATA

    def assignment(self, names: Sequence[str], call: str, form: str = "{}") -> Snippet:
        """The statements that set the variables `names` to the results of `call`."""
        new = {name: self._editor.new_name(f"new_{name}", Sort.TENSOR) for name in self.shared}
        targets = form.format(", ".join(new.get(name, name) for name in names))
        copies = [f"{name}.copy_({value})" for name, value in new.items()]
        return Snippet.of(self._origin, "", self.wrapped(f"{targets} = ", call), *copies)

    def wrapped(self, start: str, value: str) -> str:
        """A statement that ends in a call or a choice, on several lines if one would be long."""
        indent = self._editor.indent
        if self._statement.col_offset + len(indent + start + value) <= _WIDTH:
            return start + value
        match ast.parse(value, mode="eval").body:
            case ast.IfExp(test, body, orelse):
                opening = "("
                parts = [
                    ast.unparse(body),
                    f"if {ast.unparse(test)}",
                    f"else {ast.unparse(orelse)}",
                ]
            case _:
                name, _, arguments = value[:-1].partition("(")
                opening, parts = f"{name}(", [arguments]
        return "\n".join([start + opening, *(indent + part for part in parts), ")"])


def _returning(block: Snippet, origin: int, value: str) -> Snippet:
    """The block with a `return` at its end. `y = f(x)` and `return y` become `return f(x)`."""
    match block.body:
        case [*_, ast.Assign([ast.Name(name)], last) as statement] if name == value:
            if statement.lineno == statement.end_lineno:
                return block.edited({statement: f"return {block.text(last)}"})
    return block + Snippet.of(origin, f"return {value}")


def _writes(node: ast.AST) -> bool:
    return any(map(flow.written, [node, *getattr(node, "targets", ())]))


def _leaves(value: ast.expr) -> list[ast.expr]:
    match value:
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            return [leaf for part in parts for leaf in _leaves(part)]
    return [value]


def _new_variables(statements: Sequence[ast.stmt], before: Iterable[str] = ()) -> set[str]:
    """The variables that hold a tensor of their own, made by the statements, when those end."""
    new = set(before)
    for statement in statements:
        match statement:
            case ast.Assign([_], value) if flow.is_new(value):
                new.update(flow.assigned([statement]))
            case ast.Assign([ast.Name(name)], value) if flow.sources(value) == {name}:
                pass
            case ast.AugAssign():
                pass
            case ast.If(_, body, orelse):
                new = _new_variables(body, new) & _new_variables(orelse, new)
            case _:
                new.difference_update(flow.assigned([statement]))
    return new
