"""Rewriting a loop as `torch.while_loop`, or as a `torch.cond` for each of its turns."""

from __future__ import annotations

import ast

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.branches import signature
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.exits import StraightLoop, is_endless, straightened
from exportkit._draft.rewrite.numbers import keep_floats_as_tensors
from exportkit._draft.rewrite.predicates import FALSE, scalar_predicate
from exportkit._draft.rewrite.regions import MovedBlocks
from exportkit._draft.rewrite.scans import collected_lists, rewrite_as_scan
from exportkit._draft.rewrite.snippet import Snippet, tuple_of
from exportkit._draft.rewrite.sorts import Dependence, Sort
from exportkit._draft.rewrite.turns import Turns, turns_of

_NO_TURNS = "its loop may have no turns, and the code that leaves it needs a value from one"


def rewrite_while(editor: Editor, loop: ast.While) -> None:
    if not _prepare_floats(editor, loop):
        test = None if is_endless(loop) else loop.test
        _while_loop(editor, loop, straightened(editor, loop), test, {})


def rewrite_for(editor: Editor, loop: ast.For, turns: Turns) -> None:
    """Rewrite a loop over a range or over tensors."""
    if _prepare_floats(editor, loop):
        return
    if lists := collected_lists(loop):
        rewrite_as_scan(editor, loop, turns, lists)
        return
    origin = editor.code.origin(loop)
    straight = straightened(editor, loop)
    # If only the body sets a variable, one turn must run first. That is wrong for an empty loop.
    inner = set(flow.assigned([loop.target, *straight.body.body])) - {straight.done}
    needed = flow.Liveness(straight.after.body).at_start & inner
    if turns.varies and not all(editor.is_set_before(name, loop) for name in needed):
        raise NoRewriteError(_NO_TURNS)
    changed = {*flow.assigned(loop.body), *_live_after(editor, loop, straight)}
    is_unused = not turns.rows and turns.counter not in {*flow.read(loop.body), *changed}
    is_kept = turns.counter is not None and turns.counter not in changed and not is_unused
    index = str(turns.counter) if is_kept else editor.new_name("turn")
    editor.seen[index] = {Sort.INT_TENSOR if is_unused else Sort.INT}
    editor.traced[index] = Dependence.DATA
    if not flow.read([loop.iter]).isdisjoint(flow.assigned(loop.body)):
        raise NoRewriteError("its body sets a variable that its head reads")
    copy = ".clone()" * (editor.style is Style.COPYING)
    takes = [f"{row.target} = {row.tensor}[{index}]{row.suffix or copy}" for row in turns.rows]
    if turns.counter and not is_kept and not is_unused:
        takes.insert(0, f"{turns.counter} = {index}")
    advance = Snippet.of(origin, f"{index} = {index} {'+-'[turns.step < 0]} {abs(turns.step)}")
    body = Snippet.of(origin, *takes) + straight.body + advance
    test = ast.parse(f"{index} {'<>'[turns.step < 0]} ({turns.stop})", mode="eval").body
    start = f"torch.tensor({turns.start})" if is_unused else turns.start
    _while_loop(
        editor, loop, StraightLoop(body, straight.done, straight.after), test, {index: start}
    )


def rewrite_exit(editor: Editor, loop: ast.For | ast.While) -> None:
    """Rewrite the loop that a branch on data jumps in or returns from."""
    code = editor.code
    jumps = flow.jumps(loop.body)
    if not flow.returns(loop.body) and all(isinstance(each, ast.Continue) for each in jumps):
        editor.update(code.spliced(loop.body, straightened(editor, loop).body))
    elif isinstance(loop, ast.While):
        rewrite_while(editor, loop)
    elif (turns := turns_of(editor, loop.target, loop.iter)) and _suits_while(editor, loop, turns):
        rewrite_for(editor, loop, turns)
    elif not _prepare_floats(editor, loop):
        _unrolled(editor, loop, may_be_empty=bool(turns and turns.varies))


def _suits_while(editor: Editor, loop: ast.For, turns: Turns) -> bool:
    """Whether every turn runs the same ops. With `self.layers[i]` in the body, they do not."""
    picks = (node for node in flow.walk(loop.body) if isinstance(node, ast.Subscript))
    of_modules = [pick.slice for pick in picks if not editor.sorts.of(pick.value).is_tensor]
    return editor.style is not Style.OTHER_FORM and turns.counter not in flow.read(of_modules)


def _prepare_floats(editor: Editor, loop: ast.For | ast.While) -> bool:
    crossing = flow.Liveness([loop], editor.live_after(loop)).at_start & flow.read([loop])
    leaving = editor.live_after(loop) & set(flow.assigned([loop]))
    return keep_floats_as_tensors(editor, sorted(crossing | leaving))


def _live_after(editor: Editor, loop: ast.stmt, straight: StraightLoop) -> frozenset[str]:
    return flow.Liveness(straight.after.body, editor.live_after(loop)).at_start


def _while_loop(
    editor: Editor,
    loop: ast.For | ast.While,
    straight: StraightLoop,
    test: ast.expr | None,
    starts: dict[str, str],
) -> None:
    """Write the call. `starts` has the first values of the variables that the rewrite added."""
    origin, body, done = editor.code.origin(loop), straight.body, straight.done
    if done:
        starts = {**starts, done: FALSE}
    elif test is None:
        raise NoRewriteError("its loop never ends")
    region, after = MovedBlocks(editor, loop, [body]), _live_after(editor, loop, straight)
    needed = {*after, *starts, *region.shared, *flow.read([test] if test else [])}
    needed |= flow.Liveness(body.body, needed).at_start
    carried = [name for name in dict.fromkeys([*starts, *region.changed]) if name in needed]
    firsts = [starts.get(name) or _first_value(editor, loop, name) for name in carried]
    region.require_traceable(carried, Sort.INT)
    if not carried:
        raise NoRewriteError("its body changes no variable")
    goes_on, step = editor.new_helper("goes_on"), editor.new_helper("step")
    parameters, state = ", ".join(carried), tuple_of(firsts)
    if "None" in firsts:  # Only the body gives such a variable a value, so one turn runs first.
        if isinstance(loop, ast.While) and test:
            raise NoRewriteError(f"`{carried[firsts.index('None')]}` has no value before the loop")
        state = f"{step}({', '.join(firsts)})"
    answer = Snippet.of(origin, f"return {_going_on(editor, test, done)}")
    form = "({},)" if len(carried) == 1 else "{}"
    new = Snippet.of(origin, "") + editor.block(origin, f"def {goes_on}({parameters}):", answer)
    valued = [name for name, first in zip(carried, firsts, strict=True) if first != "None"]
    body = region.keeping_shapes(body, valued, editor.style is Style.COPYING)
    new += region.function(step, parameters, body, carried, form)
    used = [name if name in after or name in region.shared else "_" for name in carried]
    used = used if "_" not in flow.read([editor.function]) else carried
    new += region.assignment(used, f"torch.while_loop({goes_on}, {step}, {state})", form)
    editor.update(editor.code.spliced([loop], new + straight.after))


def _going_on(editor: Editor, test: ast.expr | None, done: str | None) -> str:
    if test is None:
        return f"~{done}"
    text = scalar_predicate(test, editor.sorts)
    if done:
        return f"~{done} & ({text})"
    return f"{text}.clone()" if text.isidentifier() else text


def _first_value(editor: Editor, loop: ast.stmt, name: str) -> str:
    """The source of the value with which a variable enters the loop. A float becomes a tensor."""
    sorts = editor.sorts
    sort = sorts.of_variable(name)
    if not editor.is_set_before(name, loop):
        return "None"
    if sort is Sort.FLOAT and sorts.dependence(ast.Name(name)) is not Dependence.DATA:
        editor.seen[name] = {Sort.FLOAT_TENSOR}
        return f"torch.tensor({name}, dtype=torch.float64)"
    if name in editor.doubles and sorts.may_be_number(name):
        return f"torch.as_tensor({name}, dtype=torch.float64)"
    if sort.is_tensor and sorts.may_be_number(name):
        dtype = ", dtype=torch.get_default_dtype()" * (Sort.INT in editor.seen.get(name, ()))
        return f"torch.as_tensor({name}{dtype if sort is Sort.FLOAT_TENSOR else ''})"
    return name + ".contiguous()" * (sort.is_tensor and editor.style is Style.COPYING)


def _unrolled(editor: Editor, loop: ast.For, may_be_empty: bool) -> None:
    """Keep the Python loop, and let each turn after the first do nothing once the loop is done."""
    code, origin, straight = editor.code, editor.code.origin(loop), straightened(editor, loop)
    if may_be_empty and straight.after:
        raise NoRewriteError(_NO_TURNS)
    body, done = straight.body, str(straight.done)
    if done in flow.Liveness(body.body, [done]).at_start:
        body = Snippet.of(origin, f"{done} = {FALSE}") + body
    region, after = MovedBlocks(editor, loop, [body]), _live_after(editor, loop, straight)
    if both := sorted(after.intersection(flow.assigned([loop.target]))):
        raise NoRewriteError(f"`{both[0]}` is read after its loop, and would have its last value")
    needed = {*after, done, *region.shared}
    needed |= flow.Liveness(body.body, needed).at_start
    carried = [name for name in region.changed if name in needed]
    region.require_traceable(carried, Sort.INT)
    step, skip = editor.new_helper("step"), editor.new_helper("skip")
    parameters, operands = signature(editor, carried)
    turn = region.function(step, parameters, body, carried)
    turn += region.function(skip, parameters, Snippet(), carried)
    later = f"torch.cond({done}, {skip}, {step}, {tuple_of(operands)})"
    call = f"{step}({', '.join(operands)}) if {done} is None else {later}"
    turn += region.assignment(carried, call)
    unset = [name for name in carried if not editor.is_set_before(name, loop)]
    header = f"for {code.inline(loop.target)} in {code.inline(loop.iter)}:"
    new = Snippet.of(origin, " = ".join([*unset, "None"])) + editor.block(origin, header, turn)
    editor.update(code.spliced([loop], new + straight.after))
