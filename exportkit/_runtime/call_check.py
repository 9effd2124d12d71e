"""Checking a call against a contract that the user passed in, and against the program's own.

The user's contract may have been made for an older program. Checking both means that it can refuse
a good call, but never lets a bad one through.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from exportkit._contract.check.generate import Accept
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.narrow import ranges_of
from exportkit._contract.spec import ConstantLeaf, Spec, leaves, positional_order
from exportkit._contract.text import describe
from exportkit._errors import GraphError, InputError
from exportkit._runtime.conversion import Devices, Dtypes, converted_spec


class CallCheck:
    """Checks a call, and flattens its arguments into the inputs of the graph.

    Attributes:
        contract: The user's contract, or the program's if the user gave none.
        own: The program's contract, or None if `contract` refuses every call that it would.
        accept: The quick, generated check. It returns the graph's inputs, or None if the call is
            bad or is not spelled as at export. `flatten` then decides.
    """

    def __init__(self, contract: InputContract, own: InputContract | None) -> None:
        self.contract, self.own = contract, own
        self.accept: Accept = (
            checker_of(contract).accept
            if own is None
            else both(checker_of(contract).accept, checker_of(own).accept)
        )

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The graph's inputs for a call in any spelling. Raises `InputError` for a bad call."""
        inputs = checker_of(self.contract).flatten(args, kwargs)
        if self.own is None:
            return inputs
        try:
            return checker_of(self.own).flatten(args, kwargs)
        except InputError as error:
            codes = sorted(
                {*plan_of(self.contract).spec.ignore, *(v.code for v in error.violations)}
            )
            raise InputError(
                f"{error}\n\nThe contract that was passed in allows this, but the program does "
                "not, so the contract may be that of an older program. To run such calls anyway, "
                f"make the contract with ignore={codes}.",
                error.violations,
            ) from None

    def converted(self, devices: Devices, dtypes: Dtypes) -> CallCheck:
        """The check for a module that was moved to these devices and cast to these dtypes."""

        def convert(contract: InputContract) -> InputContract:
            return InputContract(converted_spec(plan_of(contract).spec, devices, dtypes))

        return CallCheck(convert(self.contract), self.own and convert(self.own))


def call_check_for(own: Spec, contract: InputContract | None) -> CallCheck:
    """The check for a program's own spec. Raises `GraphError` if the contract has other inputs."""
    if contract is None:
        return CallCheck(InputContract(own), None)
    given = plan_of(contract).spec
    _require_same_inputs(given, own)
    # A program that was loaded may not know the order of the model's parameters.
    names = own.positional_names or positional_order(given)
    own = replace(own, positional_names=names, ignore=given.ignore)
    return CallCheck(contract, None if _is_as_narrow(given, own) else InputContract(own))


def both(first: Accept, second: Accept) -> Accept:
    def accept(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        return None if first(args, kwargs) is None else second(args, kwargs)

    return accept


def _is_as_narrow(given: Spec, own: Spec) -> bool:
    """Whether `given` is sure to refuse every call that `own` does, so that one check will do."""
    if given.arguments != own.arguments or positional_order(given) != positional_order(own):
        return False
    ranges = ranges_of(given)
    return (
        all(a <= ranges[dim][0] and ranges[dim][1] <= b for dim, (a, b) in ranges_of(own).items())
        and set(given.conditions).issuperset(own.conditions)
        and set(given.aliases).issuperset(own.aliases)
    )


def _require_same_inputs(given: Spec, own: Spec) -> None:
    given_inputs, own_inputs = _input_labels(given), _input_labels(own)
    if given_inputs != own_inputs:
        padded = zip([*given_inputs, "nothing"], [*own_inputs, "nothing"], strict=False)
        theirs, ours = next(pair for pair in padded if pair[0] != pair[1])
        raise GraphError(
            f"the contract is not for this program: it has {theirs} where the program has {ours}; "
            "make one with InputContract.from_program(program)"
        )


def _input_labels(spec: Spec) -> list[str]:
    """The path of each input, with its value if it is a constant."""
    return [
        f"{path}={describe(leaf)}" if isinstance(leaf, ConstantLeaf) else path
        for path, leaf in leaves(spec.arguments)
    ]
