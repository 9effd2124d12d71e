"""Checking that a draft program asserts what was assumed, and adding the model's line to it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torch.export import ExportedProgram

from exportkit._draft.data.assumptions import Assumption
from exportkit._graph.walk import graph_modules
from exportkit._torch.operators import ASSERT_SCALAR
from exportkit._torch.tracing.messages import data_symbols_in

_NOTE = "This draft assumes that the data behaves like its example"


def is_about_an_assumption(error: BaseException) -> bool:
    """Whether a draft program raised this for data that is not like its example."""
    return _NOTE in str(error)


def explain_assertions_(
    program: ExportedProgram, assumptions: Sequence[Assumption]
) -> list[Assumption]:
    """Name the model's line in each assertion on an assumed value.

    Returns:
        The assumptions that no assertion covers.
    """
    if not assumptions:
        return []
    places: dict[str, dict[str, None]] = {}
    for assumption in assumptions:
        filename, lineno = assumption.place.line
        for symbol in assumption.condition.free_symbols:
            places.setdefault(symbol.name, {})[f"{Path(filename).name}:{lineno}"] = None
    for symbol in {s for a in assumptions for s in a.condition.free_symbols if not s.is_integer}:
        # torch cannot save the bounds of a float. They can go, because the assertion checks them.
        program.range_constraints[symbol] = program.range_constraints[symbol].unknown()
    asserted = set()
    for module in graph_modules(program.graph_module):
        for node in module.graph.find_nodes(op="call_function", target=ASSERT_SCALAR):
            symbols = data_symbols_in(node.args[1])
            asserted.update(symbols)
            if lines := dict.fromkeys(line for s in symbols for line in places.get(s, ())):
                node.update_arg(1, f"{node.args[1]}. {_NOTE} at {', '.join(lines)}.")
        module.recompile()
    return [a for a in assumptions if asserted.isdisjoint(map(str, a.condition.free_symbols))]
