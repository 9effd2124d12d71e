"""Checking a program against the calls that were seen, and noting the shorthands that they use.

A *shorthand* is what a call may give in place of an argument: nothing, or an empty cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract
from exportkit._contract.json.write import write_shorthand
from exportkit._contract.read.program import structure_of
from exportkit._contract.spec import Shorthand
from exportkit._errors import InputError
from exportkit._export.trial import SideBySide
from exportkit._formats.notes import SHORTHANDS
from exportkit._observe.record import SeenCall
from exportkit._observe.unify import UnifiedCalls
from exportkit._program.arguments import argument_names
from exportkit._program.notes import add_note_, notes_of
from exportkit._program.rebuild import Example
from exportkit._tensors.compare import leaves_of_all

_MAX_MASKS = 3


def fit_to_calls_(program: ExportedProgram, model: torch.nn.Module, unified: UnifiedCalls) -> None:
    """Note the shorthands under which the program is right for all calls, or raise `InputError`."""
    names = [*unified.example.arguments, *unified.extra]
    renamed = dict(zip(names, argument_names(program), strict=True))
    trial, noted = SideBySide(model, program), notes_of(program).get(SHORTHANDS, {})
    _refuse_lost_state(trial, model, unified.example)
    calls = [*unified.calls, *_without_masks(unified.calls, unified)]
    masks, problems = sorted(unified.masks), []
    # A mask that a call leaves out may stand for ones, as in attention, or for zeros.
    for fills in itertools.islice(itertools.product((1, 0), repeat=len(masks)), 2**_MAX_MASKS):
        fill_of = dict(zip(masks, fills, strict=True))
        if unified.short:
            short = {
                renamed[name]: _shorthands(name, giving, fill_of.get(name))
                for name, giving in unified.short.items()
            }
            add_note_(program, SHORTHANDS, noted | short)
        problem = next(_problems(program, trial, calls, renamed), None)
        if problem is None:
            return
        problems.append(problem)
    raise InputError(f"the calls that were seen cannot be one program: {problems[0]}")


def _without_masks(calls: Sequence[SeenCall], unified: UnifiedCalls) -> Iterator[SeenCall]:
    """More calls to test the shorthands on: those that have a mask, with the mask taken out.

    One call without the mask proves little. At length 1, for example, positions that default to
    `arange` cannot be told from a mask of zeros.
    """
    for name, giving in unified.short.items():
        if name not in unified.masks:
            if not any(each.has_values for each in giving):
                _refuse_not_kept(giving[0], name)
            continue
        for dim, sizes in unified.sizes.items():
            large = [call for call, size in zip(calls, sizes, strict=True) if size > 1]
            if large and not any(call.has_values for call in large):
                _refuse_not_kept(large[0], f"{name} at a larger {dim}")
        for call in calls:
            if call.has_values and torch.is_tensor(call.arguments.get(name)):
                shorter = _given_as(call, name, giving[0])
                yield replace(call, call=shorter, label=f"{call.label} without {name}")


def _given_as(call: SeenCall, name: str, other: SeenCall) -> Example:
    """The call with one argument as `other` has it. If that lacks it, those after it get names."""
    values = {**call.arguments, name: other.arguments.get(name)}
    count = len(call.call[0])
    if name not in other.arguments:
        count = min(count, list(values).index(name))
        del values[name]
    return tuple(values.values())[:count], dict(list(values.items())[count:])


def _refuse_not_kept(call: SeenCall, subject: str) -> NoReturn:
    raise InputError(
        f"{call.label} is needed to check {subject}, but its inputs were not kept; observe with a "
        "larger max_calls or max_bytes"
    )


def _shorthands(name: str, calls: Sequence[SeenCall], fill: int | None) -> list[dict[str, Any]]:
    forms = (structure_of(x.arguments[name]) if name in x.arguments else None for x in calls)
    return [write_shorthand(Shorthand(form, fill)) for form in dict.fromkeys(forms)]


def _problems(
    program: ExportedProgram, trial: SideBySide, calls: Sequence[SeenCall], renamed: dict[str, str]
) -> Iterator[str]:
    # The calls that were kept without values are on the meta device.
    contract = InputContract.from_program(program, ignore=["device"])
    for seen in calls:
        args, kwargs = seen.call
        try:
            bound = contract.bind(*args, **{renamed[key]: x for key, x in kwargs.items()})
        except InputError as error:
            details = str(error).partition("\n\n")[2]
            yield f"the program that the others give refuses {seen.label}\n\n{details}"
            continue
        is_run = seen.has_values and trial.is_possible(seen.call)
        if is_run and (problem := trial.problem(seen.call, bound)):
            yield (
                f"on {seen.label} the program differs from the model: {problem}. The model "
                "takes another path there, or depends on something besides its inputs"
            )


def _refuse_lost_state(trial: SideBySide, model: torch.nn.Module, example: SeenCall) -> None:
    """A program cannot put a new tensor into a container that it is given. It must return it."""

    def lost(*args: Any, **kwargs: Any) -> list[str]:
        given = dict(zip(example.arguments, (*args, *kwargs.values()), strict=True))
        before = _tensors(given)
        returned = _tensors({"output": model(*args, **kwargs)})
        known = set(map(id, (*before.values(), *returned.values())))
        return [path for path, tensor in _tensors(given).items() if id(tensor) not in known]

    if trial.is_possible(example.call) and (paths := trial.run(lost, example.call)):
        raise InputError(
            f"the model puts a new tensor in {paths[0]} and does not return it, which a program "
            "cannot do; return the cache from forward, and pass that to the next call"
        )


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {path: x for path, x in leaves_of_all(values).items() if isinstance(x, torch.Tensor)}
