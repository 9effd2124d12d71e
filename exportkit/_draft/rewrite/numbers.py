"""Rewriting `int(t)`, `float(t)` and `len(x)`, which need one fixed value, so that it can vary."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import Editor
from exportkit._draft.rewrite.sorts import Dependence, Sort, is_scalar


def free_a_number(editor: Editor, statement: ast.stmt) -> bool:
    """Rewrite one conversion in the head of a statement, and say whether it had any."""
    code = editor.code
    nodes = [node for part in flow.head(statement) for node in ast.walk(part)]
    for node in reversed(nodes):
        # A number in an f-string only becomes text, so a traced one would be of no use.
        is_text = any(isinstance(each, ast.JoinedStr) for each in code.ancestors(node))
        if isinstance(node, ast.expr) and not is_text and (text := _traceable(editor, node)):
            editor.update(code.edited({node: text}))
            return True
    return False


def _traceable(editor: Editor, node: ast.expr) -> str | None:
    code, sorts = editor.code, editor.sorts
    match node:
        case ast.Call(ast.Name("len"), [value], []) if sorts.of(value).is_tensor:
            return f"{code.atom(value)}.shape[0]"
        case ast.Call(ast.Name("int" | "float" as name), [value], []):
            sort = sorts.of(value)
            if sort.is_tensor:
                wanted = Sort.INT_TENSOR if name == "int" else Sort.FLOAT_TENSOR
                cast = "" if sort is wanted else ".long()" if name == "int" else ".double()"
                return f"{code.atom(value)}{cast}.item()"
            if sorts.dependence(value) is Dependence.NOTHING:
                return None
            # `n * ratio` may be an int only for today's `ratio`, so it keeps its conversion.
            is_needless = sort is Sort.INT and name == "int" and _is_size_or_item(value)
            return code.atom(value) if is_needless else f"torch.sym_{name}({code.inline(value)})"
    if isinstance(code.parents[node], ast.Slice) and sorts.of(node).is_tensor:
        return f"{code.atom(node)}.item()"
    return None


def _is_size_or_item(node: ast.expr) -> bool:
    match node:
        case ast.Subscript(ast.Attribute(_, "shape")):
            return True
        case ast.Call(ast.Attribute(_, "size" | "numel" | "item")):
            return True
    return False


def free_an_index(editor: Editor, statement: ast.stmt) -> bool:
    """Write `table[i[None]][0]` for `table[i]` inside a function that was added.

    There, torch would need the value of an index that has no axes. The other uses of the same
    index in that function are rewritten with it.
    """
    code, scope = editor.code, editor.scope(statement)

    def picks(nodes: Iterable[ast.AST]) -> dict[ast.Subscript, str]:
        reads = (n for n in flow.walk(nodes) if isinstance(n, ast.Subscript))
        return {
            node: node.slice.id
            for node in reads
            if isinstance(node.slice, ast.Name)
            and isinstance(node.ctx, ast.Load)
            and isinstance(node.value, ast.Name | ast.Attribute)
            and editor.sorts.of(node.slice) is Sort.INT_TENSOR
        }

    names = picks(flow.head(statement)).values() if scope.name in editor.helpers else ()
    uses = ((node, name) for node, name in picks(scope.body).items() if name in names)
    edits = {node: f"{code.atom(node.value)}[{name}[None]][0]" for node, name in uses}
    editor.update(code.edited(edits))
    return bool(edits)


def keep_floats_as_tensors(editor: Editor, names: Iterable[str]) -> bool:
    """Replace the `.item()` or `float()` that sets some variables, and say whether any had one.

    A float that follows the data cannot be passed into the functions of torch's control flow.
    The tensor in its place acts as the float did: it has no axes, no gradient and 64 bits.
    """
    code, sorts, edits = editor.code, editor.sorts, {}
    for name in [name for name in names if sorts.of_variable(name) is Sort.FLOAT]:
        for value in flow.values_of(name, ast.walk(code.tree)):
            match value:
                case ast.Call(ast.Attribute(tensor, "item")) | ast.Call(
                    ast.Name("float"), [tensor]
                ):
                    if sorts.of(tensor).is_tensor:
                        scalar = code.atom(tensor) + ".reshape(())" * (not is_scalar(tensor))
                        edits[value] = f"{scalar}.detach().double()"
                        editor.doubles.add(name)
                        editor.seen[name] = {Sort.FLOAT_TENSOR}
    editor.update(code.edited(edits))
    return bool(edits)
