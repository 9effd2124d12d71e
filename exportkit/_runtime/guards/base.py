"""What all guards share: the calls that they accept, and how they put a result together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeAlias

from exportkit._contract.check.matching import constant_value
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.narrow import narrowed
from exportkit._contract.sample.assemble import closer
from exportkit._contract.spec import ConstantLeaf, ContainerNode, NumberLeaf, SpecNode
from exportkit._symbolic.expressions import Condition, Expr, apply

Builder: TypeAlias = Callable[[Any], Any]
"""Makes the model's result, or a part of it, from the list that a runtime returns."""


class GuardedRuntime:
    """A runtime that is called as its model is, and only with calls that a contract accepts.

    Attributes:
        contract: The contract that it was given.
        enforced: That contract with `values=True`, and with what the runtime needs besides.
    """

    def __init__(
        self, runtime: Any, contract: InputContract, needs: Iterable[Condition] = ()
    ) -> None:
        self._runtime, self.contract = runtime, contract
        spec = plan_of(contract).spec
        assumed = (replace(x, reason="torch's shapes assume it") for x in spec.assumptions)
        self.enforced = InputContract(replace(narrowed(spec, [*assumed, *needs]), values=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = checker_of(self.enforced).bind(args, kwargs)
        return self._runtime(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<guarded {type(self._runtime).__name__}: {repr(self.contract).strip('<>')}>"


def needs_of_compiled_code(contract: InputContract, runtime: str) -> list[Condition]:
    """The conditions that compiled code puts on dynamic sizes.

    None may be 0, since kernels divide by sizes. The contract knows which may not be 1 either.
    A dynamic int must fit 64 bits.
    """
    sizes: dict[Expr, None] = dict.fromkeys(
        site.size
        for site in plan_of(contract).sites
        if site.axis is not None and not isinstance(site.size, int)
    )
    reason = f"{runtime} takes no empty tensor"
    not_empty = [Condition(apply(">=", size, 1), reason=reason) for size in sizes]
    numbers = (x.size for x in plan_of(contract).sites if x.axis is None)
    reason = f"{runtime} takes 64-bit integers"
    fit = [Condition(apply("<=", number, 2**63 - 1), reason=reason) for number in numbers]
    return [*not_empty, *fit, *plan_of(contract).spec.compiler_assumptions]


def result_builder(
    node: SpecNode | None,
    places: Mapping[str, int],
    convert: Builder | None = None,
    path: str = "output",
) -> Builder:
    """The builder of the output at `path`. A class that is not defined here becomes a dict.

    Args:
        places: The position of each output in the runtime's list, by path.
        convert: Is applied to each tensor of that list.
    """
    match node:
        case ContainerNode(keys=keys):
            paths = (node.path_to(path, key) for key in keys)
            pairs = zip(node.children, paths, strict=True)
            parts = [result_builder(child, places, convert, own) for child, own in pairs]
            close = closer(node) or (lambda children: dict(zip(keys, children, strict=True)))
            return lambda results: close([part(results) for part in parts])
        case ConstantLeaf():
            value = constant_value(node)
            return lambda _: value
    pick: Builder = itemgetter(places[path])
    if isinstance(node, NumberLeaf):
        return lambda results: _as_number(pick(results))
    return pick if convert is None else lambda results: convert(pick(results))


def _as_number(value: Any) -> Any:
    """Most runtimes return a number as a tensor of one element."""
    return value if isinstance(value, int | float) else value.item()
