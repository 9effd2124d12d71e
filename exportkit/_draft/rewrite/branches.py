"""Rewriting a branch on data as `torch.cond`, as `torch.where`, or as a check."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.numbers import keep_floats_as_tensors
from exportkit._draft.rewrite.predicates import predicate
from exportkit._draft.rewrite.regions import MovedBlocks
from exportkit._draft.rewrite.snippet import Snippet, tuple_of
from exportkit._draft.rewrite.sorts import Dependence, Sort, is_scalar

_CHECKS = {
    "RuntimeError": "torch._check(",
    "ValueError": "torch._check_value(",
    "IndexError": "torch._check_index(",
}


def rewrite_if(editor: Editor, node: ast.If) -> None:
    """Take one step towards code without this `if`, which holds no `break` or `continue`."""
    code = editor.code
    if code.is_elif(node):
        nested = editor.block(code.origin(node), "else:", code.part([node]))
        editor.update(code.spliced([node], nested))
    elif not (
        _split_off_static_test(editor, node)
        or _as_check(editor, node)
        or _as_where(editor, node)
        or (editor.style is Style.OTHER_FORM and _without_test(editor, node))
        or _limit_top_k(editor, node)
        or keep_floats_as_tensors(editor, sorted(flow.read([*node.body, *node.orelse])))
    ):
        (_returning_cond if flow.returns([node]) else _assigning_cond)(editor, node)


def _split_off_static_test(editor: Editor, node: ast.If) -> bool:
    """Turn `if mask is not None and mask.any():` into one `if` inside another."""
    code, origin = editor.code, editor.code.origin(node)
    match node:
        case ast.If(ast.BoolOp(ast.And(), [first, *rest]), body, []):
            if editor.sorts.dependence(first) is Dependence.NOTHING:
                test = ast.unparse(ast.BoolOp(ast.And(), rest) if len(rest) > 1 else rest[0])
                inner = editor.block(origin, f"if {test}:", code.part(body))
                outer = editor.block(origin, f"if {code.inline(first)}:", inner)
                editor.update(code.spliced([node], outer))
                return True
    return False


def _as_check(editor: Editor, node: ast.If) -> bool:
    """Turn `if test: raise ...` into a check, which raises the same error in eager mode."""
    code = editor.code
    match node:
        case ast.If(test, [ast.Raise() as failure], orelse):
            test = ast.UnaryOp(ast.Not(), test)
        case ast.If(test, orelse, [ast.Raise() as failure]):
            pass
        case _:
            if any(isinstance(each, ast.Raise) for each in (*node.body, *node.orelse)):
                raise NoRewriteError("one branch does other work and then raises")
            return False
    match failure:
        case ast.Raise(ast.Call(error, [] | [_] as message, []), None):
            editor.refuse_inside_try(node)
        case _:
            raise NoRewriteError(
                "a check can only raise an error as `raise SomeError(message)` does"
            )
    name = code.inline(error)
    call = _CHECKS.get(name, f"torch._check_with({name}, ")
    text = code.inline(message[0]) if message else '""'
    lines = [f"{call}{_traced_bool(editor, test)}, lambda: {text})"]
    editor.update(code.spliced([node], Snippet.of(code.origin(node), *lines) + code.part(orelse)))
    return True


def rewrite_assert(editor: Editor, node: ast.Assert) -> bool:
    """Have an `assert` test a traced bool, which export turns into a check."""
    is_tensor = editor.sorts.of(node.test).is_tensor
    if is_tensor:
        editor.update(editor.code.edited({node.test: _traced_bool(editor, node.test)}))
    return is_tensor


def _traced_bool(editor: Editor, test: ast.expr) -> str:
    truth = predicate(test, editor.sorts)
    if isinstance(truth, ast.BoolOp):
        raise NoRewriteError("its test mixes Python values with tensors")
    if editor.sorts.of(truth).is_tensor:
        truth = ast.Call(ast.Attribute(truth, "item"), [], [])
    return ast.unparse(truth)


def _as_where(editor: Editor, node: ast.If) -> bool:
    match node.body, node.orelse:
        case [ast.Assign([ast.Name(name)], first)], []:
            second: ast.expr = ast.Name(name, ast.Load())
        case [ast.Assign([ast.Name(name)], first)], [ast.Assign([ast.Name(other)], second)]:
            if name != other:
                return False
        case _:
            return False
    if not (call := _where(editor, node.test, first, second)):
        return False
    editor.seen[name] = _sorts_of_where(call)
    line = Snippet.of(editor.code.origin(node), f"{name} = {call}")
    editor.update(editor.code.spliced([node], line))
    return True


def _where(editor: Editor, test: ast.expr, first: ast.expr, second: ast.expr) -> str | None:
    """A `torch.where`, if both sides are cheap, cannot fail, and have one shape and dtype."""
    sorts = editor.sorts
    truth = predicate(test, sorts)
    if is_float := Sort.FLOAT in (sorts.of(first), sorts.of(second)):
        # `torch.cond` cannot give a Python float at all.
        is_fit = all(sorts.dependence(side) is Dependence.NOTHING for side in (first, second))
        is_fit &= not any(isinstance(n, ast.BinOp) for s in (first, second) for n in ast.walk(s))
    else:
        names = flow.read([first, second])
        is_fit = is_scalar(truth) and all(map(_is_linear, (first, second))) and len(names) == 1
        is_fit &= {sorts.of(first), sorts.of(second)} == {Sort.FLOAT_TENSOR}
    is_tensor = sorts.of(truth).is_tensor and not isinstance(truth, ast.BoolOp)
    if not (is_fit and is_tensor and editor.style is Style.PLAIN):
        return None
    when, yes, no = map(ast.unparse, (truth, first, second))
    if is_float and not (_is_exact(first) and _is_exact(second)):
        # As a float32, 0.7 is another number, and `int(90 * 0.7)` would be 63 instead of 62.
        return f"torch.where({when}, torch.tensor({yes}, dtype=torch.float64), {no}).item()"
    return f"torch.where({when}, {yes}, {no})"


def _sorts_of_where(call: str) -> set[Sort]:
    return {Sort.FLOAT if call.endswith(".item()") else Sort.FLOAT_TENSOR}


def _is_exact(node: ast.expr) -> bool:
    """Whether this is a number that a float32 holds exactly."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return _is_exact(operand)
        case ast.Constant(int(value) | float(value)):
            return torch.tensor(value, dtype=torch.float32).item() == value
    return False


def _is_linear(node: ast.expr) -> bool:
    """Whether an expression only adds and scales, so that its gradient is never NaN."""
    match node:
        case ast.BinOp(left, ast.Mult(), right) if flow.read([left]) and flow.read([right]):
            return False
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
            return _is_linear(left) and _is_linear(right)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_linear(operand)
    return isinstance(node, ast.Name | ast.Constant)


def _without_test(editor: Editor, node: ast.If) -> bool:
    """Remove a test such as `if mask.any():`, whose branch does nothing for an empty selection."""
    code, test, busy, idle = editor.code, node.test, node.body, node.orelse
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, busy, idle = test.operand, idle, busy
    match test:
        case ast.Compare(subject, [ast.Eq()], [ast.Constant(0)]):
            busy, idle = idle, busy
        case ast.Compare(subject, [ast.Gt() | ast.NotEq()], [ast.Constant(0)]):
            pass
        case ast.Call(ast.Attribute(_, "any")) as subject:
            pass
        case _:
            return False
    # The work must pick its elements with what is tested, or it would not be empty.
    picks = (n for n in flow.walk(busy) if isinstance(n, ast.Subscript))
    if idle or flow.read([subject]).isdisjoint(flow.read(pick.slice for pick in picks)):
        return False
    # Nor may it do anything else, such as log or count, since it will now run on every call.
    MovedBlocks(editor, node, [code.part(busy)])
    if any(isinstance(n, ast.Expr) and not flow.written(n.value) for n in flow.walk(busy)):
        return False
    editor.unproved[code.origin(node)] = 2
    editor.update(code.spliced([node], code.part(busy)))
    return True


def _limit_top_k(editor: Editor, node: ast.If) -> bool:
    """Write `topk(min(k, n))` under `if n > k:`, since torch traces a branch without its test."""
    match node.test:
        case ast.Compare(size, [ast.Gt() | ast.GtE()], [limit]):
            if editor.sorts.of(size) is not Sort.INT:
                return False
        case _:
            return False
    code, edits = editor.code, dict[ast.expr, str]()
    for statement in node.body:
        for call in flow.walk([statement]):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "topk":
                given = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "k")]
                same = [each for each in given if ast.dump(each) == ast.dump(limit)][:1]
                edits |= dict.fromkeys(same, f"min({code.inline(limit)}, {code.inline(size)})")
        if not flow.read([node.test]).isdisjoint(flow.assigned([statement])):
            break
    editor.update(code.edited(edits))
    return bool(edits)


def _assigning_cond(editor: Editor, node: ast.If) -> None:
    code = editor.code
    blocks = [code.part(node.body), code.part(node.orelse)]
    region, live = MovedBlocks(editor, node, blocks), editor.live_after(node)
    results = [name for name in region.changed if name in live or name in region.shared]
    if not results:
        raise NoRewriteError("its branches compute nothing that is used later")
    region.require_traceable(results, Sort.INT)
    functions, call = _cond(editor, node, region, blocks, results)
    older = [name for name in results if editor.is_set_before(name, node)]
    use = region.keeping_shapes(region.assignment(results, call), older, editor.keeps_shapes)
    editor.update(code.spliced([node], functions + use))


def _returning_cond(editor: Editor, node: ast.If) -> None:
    """Rewrite an `if` with a `return` in it. Other branches get the rest of the function."""
    code = editor.code
    blocks = [code.part(node.body), code.part(node.orelse)]
    inner: ast.stmt = node
    while not all(flow.ends(block.body) for block in blocks):
        rest, outer = code.part(code.following(inner)), code.parents[inner]
        blocks = [block if flow.ends(block.body) else block + rest for block in blocks]
        if not isinstance(outer, ast.If):
            break
        inner = outer
    returned = [each.value for block in blocks for each in flow.returns(block.body)]
    if not all(flow.ends(block.body) for block in blocks):
        raise NoRewriteError("only one of its branches returns a value")
    if any(value is None or isinstance(value, ast.Constant) for value in returned):
        raise NoRewriteError("one branch returns a constant, which is not a tensor")
    if keep_floats_as_tensors(editor, sorted(flow.read(blocks[0].body + blocks[1].body))):
        return
    region = MovedBlocks(editor, node, blocks)
    if region.shared:
        raise NoRewriteError(f"it writes into `{region.shared[0]}`, which other code may also hold")
    functions, call = _cond(editor, node, region, blocks, [])
    new = functions + Snippet.of(code.origin(node), "", region.wrapped("return ", call))
    editor.update(code.spliced([node, *code.following(node)], new))


def _cond(
    editor: Editor,
    node: ast.If,
    region: MovedBlocks,
    blocks: Sequence[Snippet],
    results: Sequence[str],
) -> tuple[Snippet, str]:
    """The definitions of the two functions, and the call of `torch.cond`."""
    sorts, test = editor.sorts, node.test
    if isinstance(test, ast.UnaryOp) and type(test.op) is ast.Not and not sorts.of(test).is_tensor:
        test, blocks = test.operand, blocks[::-1]
    needed = {name for block in blocks for name in flow.Liveness(block.body, results).at_start}
    given = [name for name in region.changed if name in needed]
    for name in given:
        if not editor.is_set_before(name, node) and name in results and name not in region.shared:
            raise NoRewriteError(f"only one branch sets `{name}`")
        if sorts.of_variable(name).is_tensor and sorts.may_be_number(name):
            raise NoRewriteError(f"`{name}` is a number on one path and a tensor on another")
    parameters, operands = signature(editor, given)
    names = [editor.new_helper(name) for name in ("if_true", "if_false")]
    first, second = (
        region.function(name, parameters, block, results)
        for name, block in zip(names, blocks, strict=True)
    )
    arguments = [_source(editor, test), *names, *[tuple_of(operands)] * bool(operands)]
    return first + second, f"torch.cond({', '.join(arguments)})"


def signature(editor: Editor, names: Sequence[str]) -> tuple[str, list[str]]:
    """The parameters of a branch, and its operands. Only tensors can be operands."""
    operands = [name for name in names if editor.sorts.of_variable(name).is_tensor]
    others = [f"{name}={name}" for name in names if name not in operands]
    return ", ".join([*operands, *others]), operands


def _source(editor: Editor, test: ast.expr) -> str:
    truth = predicate(test, editor.sorts)
    return editor.code.inline(test) if truth is test else ast.unparse(truth)


def rewrite_choice(editor: Editor, node: ast.IfExp) -> None:
    """Rewrite a conditional expression."""
    code, sides = editor.code, (node.body, node.orelse)
    if call := _where(editor, node.test, *sides):
        if isinstance(parent := code.parents[node], ast.Assign):
            editor.seen.update({name: _sorts_of_where(call) for name in flow.assigned([parent])})
    elif keep_floats_as_tensors(editor, sorted(flow.read(sides))):
        return
    else:
        if any(flow.written(each) or isinstance(each, ast.NamedExpr) for each in flow.walk(sides)):
            raise NoRewriteError("one of its sides changes a tensor or a variable")
        functions = ", ".join(f"lambda: {_new_value(editor, side)}" for side in sides)
        call = f"torch.cond({_source(editor, node.test)}, {functions})"
        match code.parents[node]:
            case ast.Assign([ast.Name(name)]) as parent if editor.keeps_shapes:
                call += f".reshape({name}.shape)" * editor.is_set_before(name, parent)
    editor.update(code.edited({node: call}))


def _new_value(editor: Editor, node: ast.expr) -> str:
    if isinstance(node, ast.Tuple):
        return tuple_of([_new_value(editor, part) for part in node.elts])
    sort = editor.sorts.of(node)
    if isinstance(node, ast.Constant) and sort is not Sort.INT:
        raise NoRewriteError("one of its sides is a constant, which is not a tensor")
    if sort is not Sort.INT and editor.style is Style.COPYING:
        return f"{editor.code.atom(node)}.clone(memory_format=torch.contiguous_format)"
    is_new = sort is Sort.INT or flow.is_new(node) or isinstance(node, ast.IfExp)
    return editor.code.inline(node) if is_new else f"{editor.code.atom(node)}.clone()"
