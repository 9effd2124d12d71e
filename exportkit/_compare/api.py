"""`compare`: running a program and a back end or another program, value by value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._compare.backend import backend_outcome, backend_state, backend_values
from exportkit._compare.blame import find_culprit
from exportkit._compare.bodies import body_programs
from exportkit._compare.matching import matched_values
from exportkit._compare.outcomes import comparable, differences_between, lost_writes
from exportkit._compare.replay import CallOutcome, Replay, Seen
from exportkit._compare.result import Comparison
from exportkit._compare.rows import make_rows, own_errors, total_errors
from exportkit._contract.contract import InputContract, checker_of
from exportkit._errors import UnsupportedValueError, require_type
from exportkit._minify.predicates.api import Backend
from exportkit._passes.framework.runner import ProgramStep, run_pass
from exportkit._program.inline_calls import inline_blocks_
from exportkit._tensors.compare import Tolerance
from exportkit._text import counted, did_you_mean, listed
from exportkit._torch.shapes.fake import unset_fake_temporarily


def compare(
    program: ExportedProgram,
    other: ExportedProgram | Backend,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Run a program and a back end or another program, and find the op at which they part.

    Examples:
        >>> def backend(program, args):
        ...     for node in program.graph.nodes:
        ...         if node.target is torch.ops.aten.tanh.default:
        ...             node.target = torch.ops.aten.tan.default
        ...     return program.module()
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ELU())
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> result = ek.compare(program, backend)
        >>> result.ok, result.culprit.name, result.culprit.module
        (False, 'tanh', '1')

    Each op is also run on the operands that the other side had, which separates the op's own error
    from the error that it was given. The programs, the arguments and the random state are left as
    they were.

    Args:
        program: The program whose eager values count as right.
        other: A program that came from the same model, such as `program` after a pass. Or a back
            end: `other(candidate, args)` returns a function that is then called with `*args`. Or
            the name of a `torch.compile` back end. A back end gets the program, one that returns
            every value, and one that returns the weights that the program writes, if there are
            any. They take the leaves of their arguments by position.
        args: The positional arguments of the call. With no arguments at all, the call is the
            program's example.
        kwargs: The keyword arguments.
        rtol: The relative tolerance. By default it follows the dtype, as in `verify`.
        atol: The absolute tolerance. By default it follows the size of the values.

    Returns:
        A row for each value, and the culprit.

    Raises:
        InputError: A program refuses the call.
        UnsupportedError: The two sides return different numbers of values, or a weight has no data.
        TypeError: An argument has the wrong type.
    """
    require_type("program", program, ExportedProgram)
    _require_other(other)
    require_type("args", args, tuple, list, advice="write a single argument as (x,)")
    require_type("kwargs", kwargs, Mapping, NoneType)
    tolerance = Tolerance(rtol, atol)
    call = (tuple(args), dict(kwargs or {})) if args or kwargs else program.example_inputs
    with unset_fake_temporarily(), torch.inference_mode(False):
        reference = _replay(program, call or ((), {}))
        if isinstance(other, ExportedProgram):
            theirs = _replay(other, call or ((), {}))
            _require_same_results(program, other)
            values, outcome = theirs.record()
            outcome = comparable(outcome, other, like=program)
            return _judge(reference, matched_values(reference, theirs, values), outcome, tolerance)
        # The program also runs as it is, as a fault in fusing may vanish once values are returned.
        outcome = backend_outcome(other, program, reference.inputs)
        seen, observed = backend_values(other, reference)
        state = outcome.state if isinstance(other, str) else backend_state(other, reference)
        outcome, observed = (replace(each, state=state or {}) for each in (outcome, observed))
        result = _judge(reference, seen, outcome, tolerance, observed)
        notes = [*result.notes, *_fault_inside(result, reference, seen, other, tolerance)]
        if state is None:
            notes.append("Writes to weights were not compared, as the test with two calls raised.")
        return replace(result, notes=tuple(notes))


def _require_other(other: object) -> None:
    if isinstance(other, torch.nn.Module):
        raise TypeError(
            "other must be a program or a back end, but got a module. Export it first, or use "
            "verify to compare a program with its model."
        )
    if isinstance(getattr(other, "contract", None), InputContract):
        raise TypeError(
            "other must be a program or a back end, but got a guarded runtime. Use verify to "
            "compare that with the model."
        )
    require_type("other", other, ExportedProgram, Callable, str)
    if isinstance(other, str) and other not in (names := torch.compiler.list_backends(())):
        hint = did_you_mean(other, names, "see torch.compiler.list_backends()")
        raise UnsupportedValueError(f"other names no back end of torch.compile: {other!r}; {hint}")


def _require_same_results(program: ExportedProgram, other: ExportedProgram) -> None:
    ours, theirs = (each.call_spec.out_spec.num_leaves for each in (program, other))
    if ours != theirs:
        raise UnsupportedValueError(
            f"program returns {counted(ours, 'value')} and other returns {theirs:,}, so they are "
            "not two forms of one model"
        )


def _replay(program: ExportedProgram, call: tuple[tuple[Any, ...], dict[str, Any]]) -> Replay:
    inputs = checker_of(InputContract.from_program(program)).flatten(*call)
    return Replay(run_pass(program, ProgramStep(inline_blocks_)), inputs)


def _judge(
    reference: Replay,
    seen: Seen,
    outcome: CallOutcome,
    tolerance: Tolerance,
    observed: CallOutcome | None = None,
) -> Comparison:
    """Compare the other side with the reference.

    Args:
        seen: The other side's tensors.
        outcome: What its call did.
        observed: For a back end, the outcome of the run that returned `seen`.
    """
    errors, expected = total_errors(reference, seen)
    differ = partial(differences_between, reference.program, expected=expected, tolerance=tolerance)
    differences = tuple(differ(outcome))
    if observed is None:
        differences += tuple(lost_writes(reference.program, outcome, expected, tolerance))
    own = own_errors(reference, seen, tolerance, at_any_scale=bool(differences))
    # A pass may change inner values on purpose, but a back end was asked for exactly these.
    culprit = find_culprit(reference, seen, own) if differences or observed else None
    rows = make_rows(reference, errors, own)
    unmatched = [node for node in reference.slots if node not in seen]
    notes: list[str] = []
    if culprit is not None:
        notes += _shared_blame(culprit, unmatched)
    elif differences:
        drawn = [node.name for node in sorted(reference.random) if node in rows and node not in own]
        if drawn:
            notes.append(f"The two sides draw different random numbers in {listed(drawn)}.")
        elif observed and not any(differ(observed)):
            notes.append(
                "The difference goes away when the back end returns every value, so it probably "
                "comes from fusing ops or reusing memory. minify can find those ops."
            )
        elif any(error.expected is not None for error in own.values()):
            notes.append("The error builds up from rounding. If that is expected, raise rtol.")
    return Comparison(
        ok=not differences and culprit is None,
        culprit=None if culprit is None else rows[culprit],
        rows=tuple(rows.values()),
        differences=differences,
        unmatched=tuple(node.name for node in unmatched),
        notes=tuple(notes),
    )


def _fault_inside(
    result: Comparison, reference: Replay, seen: Seen, backend: Backend, tolerance: Tolerance
) -> list[str]:
    """A note on the op that is wrong in the culprit's body, if it is wrong there on its own too."""
    if result.culprit is None:
        return []
    (call,) = [node for node in seen if node.name == result.culprit.name]
    # The culprit is known, so a body that cannot be exported or compiled alone is no failure.
    with suppress(Exception):
        for body in body_programs(reference, seen, call):
            inner = compare(body, backend, rtol=tolerance.rtol, atol=tolerance.atol)
            if (row := inner.culprit) is not None:
                return [f"Inside {call.name}, the culprit is {row.name} ({row.op}).", *inner.notes]
    return []


def _shared_blame(culprit: Node, unmatched: Sequence[Node]) -> Iterator[str]:
    """A note on the ops without a counterpart whose errors count as the culprit's own."""
    feeding, pending, candidates = set[Node](), [culprit], set(unmatched)
    while pending:
        new = candidates.intersection(pending.pop().all_input_nodes) - feeding
        feeding |= new
        pending += new
    if feeding:
        names = listed(node.name for node in sorted(feeding))
        yield f"The other program has no value for {names}, so the fault may lie there too."
