"""Rewriting a `for` loop that collects one tensor in each turn as a `scan`."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.regions import MovedBlocks
from exportkit._draft.rewrite.snippet import Snippet, tuple_of
from exportkit._draft.rewrite.sorts import Dependence, Sort
from exportkit._draft.rewrite.turns import Rows, Turns


def collected_lists(loop: ast.For | Snippet) -> dict[str, tuple[ast.stmt, ast.expr]]:
    """For each list to which every turn appends, that statement and the value."""
    found: dict[str, tuple[ast.stmt, ast.expr]] = {}
    for statement in loop.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
                if name not in flow.assigned(loop.body):
                    found[name] = (statement, value)
    return found


def rewrite_as_scan(
    editor: Editor, loop: ast.For, turns: Turns, lists: Mapping[str, object]
) -> None:
    code, origin, after = editor.code, editor.code.origin(loop), editor.live_after(loop)
    if flow.jumps(loop.body) or flow.returns(loop.body) or loop.orelse:
        raise NoRewriteError("it collects a list and may leave its loop early")
    if both := sorted(after.intersection(flow.assigned([loop.target]))):
        raise NoRewriteError(f"`{both[0]}` is read after its loop")
    body, turns = _with_rows(editor, code.part(loop.body), turns)
    items = {name: editor.new_name(f"{name}_item", Sort.TENSOR) for name in lists}
    appends = collected_lists(body).items()
    body = body.edited({s: f"{items[n]} = {body.atom(value)}.clone()" for n, (s, value) in appends})
    region = MovedBlocks(editor, loop, [body])
    needed = {*after, *region.shared}
    needed |= flow.Liveness(body.body, needed).at_start
    carried = [name for name in region.changed if name in needed]
    region.require_traceable(carried)
    if unset := [name for name in carried if not editor.is_set_before(name, loop)]:
        raise NoRewriteError(f"`{unset[0]}` has no value before the loop")
    firsts = list(carried)
    if not carried:  # `scan` needs something to carry.
        carried, firsts = [editor.new_name("unused", Sort.TENSOR)], ["torch.zeros(())"]
    parameters, inputs, start = _inputs(editor, origin, turns, carried)
    step = editor.new_helper("step")
    form = f"{_packed(carried, '{}')}, {_packed(list(items.values()))}"
    body = region.keeping_shapes(body, carried, editor.style is Style.COPYING)
    new = region.function(step, parameters, start + body, carried, form)
    editor.scan = editor.scan or editor.new_name("scan")
    call = f"{editor.scan}({step}, {_packed(firsts)}, {inputs})"
    new += region.assignment(carried, call, f"{_packed(carried, '{}')}, {_packed(list(lists))}")
    _replace_lists(editor, loop, list(lists), new)


def _packed(names: list[str], text: str | None = None) -> str:
    text = text or ", ".join(names)
    return text if len(names) == 1 else f"({text})"


def _with_rows(editor: Editor, body: Snippet, turns: Turns) -> tuple[Snippet, Turns]:
    """If the counter only picks slices of tensors, as in `x[:, t]`, loop over those slices."""
    if (turns.start, turns.step, turns.rows) != ("0", 1, ()):
        return body, turns
    new, names = body, dict[tuple[str, int], str]()
    while use := next(
        (n for n in ast.walk(new.tree) if getattr(n, "id", 0) == turns.counter), None
    ):
        parent = new.parents[use]
        index: list[ast.AST] = [*parent.elts] if isinstance(parent, ast.Tuple) else [use]
        pick = new.parents[parent] if isinstance(parent, ast.Tuple) else parent
        axis, texts = index.index(use), [ast.unparse(each) for each in index if each is not use]
        if not isinstance(pick, ast.Subscript) or not _is_row(editor, body, pick, index, axis):
            return body, turns
        key = (new.atom(pick.value), axis)
        wanted = f"{key[0].rpartition('.')[2]}_{turns.counter}"
        names[key] = names.get(key) or editor.new_name(wanted, editor.sorts.of(pick.value))
        new = new.edited({pick: names[key] + f"[{', '.join(texts)}]" * bool(set(texts) - {":"})})
    rows = []
    for (tensor, axis), name in names.items():
        is_whole = turns.stop in (f"{tensor}.shape[{axis}]", f"{tensor}.size({axis})")
        moved = tensor + f".movedim({axis}, 0)" * bool(axis)
        rows.append(Rows(name, moved if is_whole else f"{moved}.narrow(0, 0, {turns.stop})"))
    return (new, replace(turns, counter=None, rows=tuple(rows))) if rows else (body, turns)


def _is_row(
    editor: Editor, body: Snippet, pick: ast.Subscript, index: Sequence[ast.AST], axis: int
) -> bool:
    """Whether `index[axis]` picks from a tensor that the loop leaves alone, beside slices."""
    changed = {
        *flow.assigned(body.body),
        *flow.read(filter(None, map(flow.written, flow.walk(body.body)))),
    }
    return (
        isinstance(pick.value, ast.Name | ast.Attribute)
        and editor.sorts.of(pick.value).is_tensor
        and changed.isdisjoint(flow.read([pick.value]))
        and all(ast.unparse(each) == ":" for each in index[:axis])
        and all(isinstance(each, ast.Slice | ast.Constant) for each in index[axis + 1 :])
    )


def _inputs(
    editor: Editor, origin: int, turns: Turns, carried: list[str]
) -> tuple[str, str, Snippet]:
    """The parameters of the step, the tensors to scan, and the first statements of the step."""
    rows, lines = list(turns.rows), []
    if turns.counter:
        bounds = [turns.start, turns.stop, str(turns.step)]
        bounds = [turns.stop] if (turns.start, turns.step) == ("0", 1) else bounds
        rows.append(Rows(turns.counter, f"torch.arange({', '.join(bounds)})", ".item()"))
        editor.traced[turns.counter] = Dependence.DATA
    names = []
    for wanted, parts in (("state", carried), ("rows", [each.target for each in rows])):
        is_plain = len(parts) == 1 and parts[0].isidentifier()
        names.append(parts[0] if is_plain else editor.new_name(wanted, Sort.TENSOR))
        lines += [] if is_plain else [f"{', '.join(parts)} = {names[-1]}"]
    lines += [f"{each.target} = {each.target}{each.suffix}" for each in rows if each.suffix]
    if turns.counter and turns.step > 0:  # Indexing needs to know that the counter is in range.
        lines += [f"torch._check({turns.counter} >= {turns.start})"]
        lines += [f"torch._check({turns.counter} < {turns.stop})"]
    tensors = [each.tensor for each in rows]
    inputs = tensors[0] if len(tensors) == 1 else tuple_of(tensors)
    return ", ".join(names), inputs, Snippet.of(origin, *lines)


def _replace_lists(editor: Editor, loop: ast.For, lists: list[str], new: Snippet) -> None:
    """Put `new` in the place of the loop. Each list is now the stack of its items."""
    code, edits, empties = editor.code, {}, []
    appends = [statement for statement, _ in collected_lists(loop).values()]
    for node in ast.walk(editor.scope(loop)):
        if not isinstance(node, ast.Name) or node.id not in lists:
            continue
        parent = code.parents[node]
        if ast.unparse(parent) == f"{node.id} = []" and parent in code.siblings(loop):
            empties.append(parent)
        elif node.lineno > (loop.end_lineno or 0) and (text := _joined(parent, node.id)):
            edits[parent] = text
        elif not any(each in appends for each in code.ancestors(node)):
            raise NoRewriteError(f"the list `{node.id}` is not only passed to `stack` or `cat`")
    if len(empties) != len(lists):
        raise NoRewriteError(f"the list `{lists[0]}` does not start empty just before the loop")
    # Each edit leaves the lines above it where they were, so they are made from the bottom up.
    code = code.edited(edits).spliced([loop], new)
    for statement in reversed(empties):
        code = code.spliced([statement], Snippet())
    editor.seen.update({name: {Sort.TENSOR} for name in lists})
    editor.update(code)


def _joined(call: ast.AST, name: str) -> str | None:
    """What takes the place of `torch.stack(name)` or `torch.cat(name)`."""
    match call:
        case ast.Call(ast.Attribute(ast.Name("torch"), "stack" | "cat" as how), [_, *args], named):
            axes = [ast.unparse(axis) for axis in (*args, *(each.value for each in named))]
            axis = axes[0] if axes else "0"
            stacked = name if axis == "0" else f"{name}.movedim(0, {axis})"
            if how == "stack":
                return stacked + ".contiguous()" * (axis != "0")
            if axis.isdigit():
                return f"{stacked}.flatten({axis}, {int(axis) + 1})"
    return None
