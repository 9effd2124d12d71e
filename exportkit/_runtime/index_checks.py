"""Testing an index just before its op runs, for the calls that no limit on the inputs can decide.

Each indexing node of a runner's graph carries a *mark* in its `meta`, as plain data that pickles.
`with_index_checks` makes a copy of the graph in which the marked nodes test their indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from exportkit._contract.check.elements import all_within, violation
from exportkit._contract.limits.analysis import Analysis
from exportkit._contract.limits.lookups import Lookup, lookups
from exportkit._contract.limits.ops import classified
from exportkit._contract.limits.reasons import Blame, place_of
from exportkit._contract.spec import ElementLimit
from exportkit._errors import Violation
from exportkit._graph.direct import direct_module
from exportkit._graph.walk import all_nodes
from exportkit._torch.operators import schema_of

INDEX_MARK = "index"
"""The key in `meta`. Its value has a dict for each lookup, and for each call of a shared body."""


class BadIndex(Exception):
    """An op was not run, as one of its indices is out of range.

    Attributes:
        violation: The fault, put down to the input that the index most likely comes from.
        limited: The inputs on whose elements the op puts a limit.
    """

    def __init__(self, violation: Violation, limited: set[str]) -> None:
        super().__init__(violation.message)
        self.violation, self.limited = violation, limited


def index_marks(analysis: Analysis) -> dict[fx.Node, list[dict[str, Any]]]:
    """The mark of each node that can test its indices."""
    marks: dict[fx.Node, list[dict[str, Any]]] = {}
    blame = Blame()
    for outcome in analysis.outcomes:
        if outcome.lookup is not None and outcome.call.reach.followed:
            marks.setdefault(outcome.call.node, []).append(
                {
                    "position": outcome.position,
                    "proven": outcome.proven,
                    "place": place_of(outcome.call),
                    "reason": outcome.reason,
                    "path": blame(outcome.lookup.index),
                    "limited": outcome.limited,
                }
            )
    return marks


def with_index_checks(module: fx.GraphModule, *, proven_too: bool) -> fx.GraphModule:
    """A copy of a runner's graph that raises `BadIndex`, or `module` if it needs no test."""

    def is_tested(node: fx.Node) -> bool:
        return any(proven_too or not each["proven"] for each in node.meta.get(INDEX_MARK, ()))

    def adjust(node: fx.Node, copies: Mapping[fx.Node, fx.Node]) -> None:
        if is_tested(node):
            copies[node].target = _tested(node.target, node.meta[INDEX_MARK])

    return direct_module(module, None, adjust) if any(map(is_tested, all_nodes(module))) else module


def _tested(op: Any, mark: list[dict[str, Any]]) -> Callable[..., Any]:
    schema, name = schema_of(op), classified(str(op))[0]
    assert schema is not None

    def with_tested_indices(*args: Any, **kwargs: Any) -> Any:
        arguments = schema.bind(args, kwargs)
        found = lookups(name, arguments)
        if all_within(*map(_test_of, found)):
            return op(*args, **kwargs)
        for position, lookup in enumerate(found):
            if (fault := violation(*_test_of(lookup))) is None:
                continue
            error = _bad_index(fault, [each for each in mark if each["position"] == position])
            if lookup.offsets or lookup.always or _has_work(lookup, arguments):
                raise error
            try:  # An op with an empty operand may ignore its indices, so let torch decide.
                return op(*args, **kwargs)
            except (IndexError, RuntimeError):
                raise error from None
        return op(*args, **kwargs)

    return with_tested_indices


def _test_of(lookup: Lookup) -> tuple[torch.Tensor, Any, Any, ElementLimit]:
    limit = ElementLimit("", None, None, None, lookup.ignore_index, lookup.offsets)
    index = lookup.index
    index = torch.tensor(index, device="cpu") if isinstance(index, int) else index
    if not lookup.offsets:  # Under `vmap` this gives the indices of the whole batch.
        index = torch.func.debug_unwrap(index)
    return index, lookup.low, math.inf if lookup.high is None else lookup.high, limit


def _has_work(lookup: Lookup, arguments: Mapping[str, Any]) -> bool:
    """Whether no operand is empty, other than along the axis that is indexed."""
    operands = (each for value in arguments.values() for each in _listed(value))
    return all(
        size or (tensor is lookup.table and lookup.axis in (axis, None))
        for tensor in operands
        if isinstance(tensor, torch.Tensor)
        for axis, size in enumerate(tensor.shape)
    )


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _bad_index(fault: Violation, mark: list[dict[str, Any]]) -> BadIndex:
    """The error for a fault. It names the table, unless calls of a shared body have several."""
    first, rule = mark[0], fault.message.partition(", but ")[2]
    is_one_table = len({each["reason"] for each in mark}) == 1
    message = f"leads to the index {fault.actual} for {first['place']}, but "
    message += f"that {rule}" if rule.startswith("must") else rule
    message += f" ({first['reason']})" * is_one_table
    path = first["path"]
    blamed = Violation(
        "element",
        path,
        None,
        fault.expected,
        fault.actual,
        message if path else f"the call {message}",
    )
    return BadIndex(blamed, {each for entry in mark for each in entry["limited"]})
