"""Findings for branches and sizes that depend on the values in tensors."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from exportkit._draft import comparisons
from exportkit._draft.data.assumptions import Assumption, Origin
from exportkit._draft.data.checks import Check, CheckWriter
from exportkit._draft.data.general import GeneralFix
from exportkit._draft.places import CodePlace
from exportkit._draft.result import Finding
from exportkit._draft.source import Statement


def data_dependent_finding(
    assumptions: Sequence[Assumption],
    origins: Mapping[sympy.Symbol, Origin],
    general: GeneralFix,
    taken: set[str],
) -> Finding:
    """The one finding for all that was assumed in a statement.

    Args:
        taken: The variables that other findings' checks add. This one's are added to it.
    """
    place = assumptions[0].place
    statement = place.instruction.statement
    writer = CheckWriter(place.instruction, origins, taken)
    # A statement may assume several things each time that it runs. A series has the checks for one
    # of those things, over all the runs. Python compiles the test of a `while` twice, so there the
    # offset of the instruction does not tell series apart.
    series: dict[Any, list[Check]] = {}
    is_while = statement and isinstance(statement.node, ast.While)
    for each in _strongest(assumptions):
        key = (is_while or each.place.instruction.offset, each.place.library_calls)
        series.setdefault(key, []).append(writer.check(each))
    checks = list(dict.fromkeys(itertools.chain(*series.values())))
    varies = any(len(set(each)) > 1 for each in series.values())

    meanings = list(dict.fromkeys(f"`{check.meaning}`" for check in checks))
    shown = meanings[:3] + [f"{len(meanings) - 3} more"] * (len(meanings) > 3)
    message = "This line depends on the values in a tensor. The draft assumes " + (
        f"what each run gave on the example: {', '.join(shown)}."
        if varies
        else f"{' and '.join(shown)}, as on the example."
    )
    options = [general.text or _advice(statement, assumptions) + _because(general.reason)]
    # For `n = int(x)`, no check that fixes `n` is offered. If a later line needs one, it says so.
    is_freed = general.text and isinstance(statement and statement.node, ast.Assign)
    is_freed = is_freed and all(
        each.fixes_a_symbol and not _is_branch(each.place) for each in _strongest(assumptions)
    )
    if not (varies or is_freed or any(map(_fixes_a_float, assumptions))):
        options.append(writer.fix(checks))
    count = max(map(len, series.values()))
    return place.finding("data_dependent", message, "\n\n".join(options), count)


def _strongest(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Leave out `n != 0` when the same instruction goes on to assume `n == 4`."""

    def subject(assumed: Assumption) -> tuple[int, frozenset[sympy.Symbol]]:
        return assumed.place.instruction.offset, frozenset(assumed.condition.free_symbols)

    fixed = {subject(a): a for a in assumptions if a.fixes_a_symbol}
    strongest = [a for a in assumptions if fixed.get(subject(a), a) is a]
    # `0 < x < 5` goes into one variable. Its truth is that of the last link that was tested.
    chained = [a for a in strongest if a.place.instruction.chain and not a.is_named]
    last = {a.place.instruction.chain: a.place.instruction.offset for a in chained}
    return [
        a
        for a in strongest
        if a not in chained or last[a.place.instruction.chain] == a.place.instruction.offset
    ]


def _fixes_a_float(assumed: Assumption) -> bool:
    """Whether a float must equal the example's. That is never worth suggesting as a check."""
    is_float = any(not symbol.is_integer for symbol in assumed.condition.free_symbols)
    return is_float and isinstance(assumed.condition, sympy.Eq)


def needed_checks(
    assumptions: Sequence[Assumption], origins: Mapping[sympy.Symbol, Origin]
) -> tuple[str, ...]:
    """The conditions of a statement, if they are only limits that ops put on numbers with names."""
    writer = CheckWriter(assumptions[0].place.instruction, origins, set())
    checks = [writer.check(each) for each in assumptions]
    is_limit = all(
        not isinstance(each.condition, sympy.Eq) and not _is_branch(each.place)
        for each in assumptions
    )
    is_named = not writer.adds_variables and not any(check.unnamed for check in checks)
    return tuple(dict.fromkeys(check.code for check in checks)) if is_limit and is_named else ()


def inner_finding(place: CodePlace, general: GeneralFix) -> Finding:
    """The finding for a line inside `torch.cond` or a like op, at which tracing stopped."""
    message = (
        "This line depends on the values in a tensor. It is inside torch.cond or a like op, where "
        "a draft has no values to go on with."
    )
    advice = f"{_BRANCH_ADVICE}\n{_NUMBER_ADVICE}{_because(general.reason)}"
    return place.finding("data_dependent", message, general.text or advice)


def _because(reason: str) -> str:
    return f"\n# No code is offered, because {reason}." if reason else ""


def _advice(statement: Statement | None, assumptions: Sequence[Assumption]) -> str:
    """How to make the program right for all inputs, where no code for that could be written."""
    is_branch = all(_is_branch(each.place) for each in assumptions)
    match statement and statement.node:
        case ast.Assert() | ast.If(body=[ast.Raise()]):
            return _VALIDATION_ADVICE
        case ast.For():
            return _FOR_ADVICE
        case ast.While() if is_branch:
            return _WHILE_ADVICE
    return _BRANCH_ADVICE if is_branch else _NUMBER_ADVICE


def _is_branch(place: CodePlace) -> bool:
    """Whether the instruction needed a truth value, and not a number."""
    match computed := place.instruction.computed:
        case ast.Call(ast.Name("bool")):
            return True
    is_comparison = comparisons.as_tensor(computed, place.expression_sorts) is not None
    return place.instruction.takes_truth or is_comparison


_BRANCH_ADVICE = (
    "# To keep both branches, move each into a function that returns new tensors, and call\n"
    "# torch.cond(test, if_true, if_false). If one only saves work, remove the test."
)
_VALIDATION_ADVICE = (
    "# If the program need not make this test, skip it when torch.compiler.is_exporting()."
)
_WHILE_ADVICE = (
    "# To let the number of turns vary, move the test and the body into functions of the\n"
    "# tensors that change, and call torch.while_loop(test, body, tensors)."
)
_FOR_ADVICE = (
    "# Export unrolls a Python loop, so its length cannot vary. Loop over every candidate, such\n"
    "# as all the experts, and let those with no work get empty tensors; or use tensor ops."
)
_NUMBER_ADVICE = (
    "# To let the value vary, keep it a tensor, or use .item() and .shape[0] only in arithmetic\n"
    "# and as sizes. int(), float(), len(), range() and indexing a list each need one fixed value."
)
