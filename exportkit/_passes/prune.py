"""Removing what does nothing."""

from __future__ import annotations

from torch.export import ExportedProgram

from exportkit._graph.types.recorded import expressions, sizes_from_data, symbolic_values
from exportkit._passes.assertions import drop_proven_assertions_
from exportkit._passes.framework.scope import Scope, TopLevel, rewritten
from exportkit._passes.no_ops import drop_no_ops_


def prune(program: ExportedProgram) -> ExportedProgram:
    """Return a program without no-ops, proven assertions, dead code and unused weights.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.ReLU()).eval()
        >>> program = torch.export.export(model, (torch.ones(3),))
        >>> [node.name for node in ek.prune(program).graph.nodes]
        ['input', 'relu', 'output']

    Random ops stay even when nothing uses them, because they advance the generator. So do
    mutations, effects, `detach`, and the assertions that check data or a caller's inputs.

    Args:
        program: The program, which is not changed.

    Returns:
        The new program. The parameters that it keeps are still parameters.
    """
    return rewritten(program, prune_)


def prune_(scope: Scope) -> None:
    drop_proven_assertions_(scope)
    drop_no_ops_(scope)
    _drop_dead_code_(scope)
    if isinstance(scope, TopLevel):
        scope.remove_unused_()


def _drop_dead_code_(scope: Scope) -> None:
    symbols: set[object] = set()  # The op that brings one in stays while a later size has it.
    for node in reversed(scope.graph.nodes):
        unused = node.op not in ("placeholder", "output") and not node.users
        if unused and scope.memory.effects[node].pure and symbols.isdisjoint(sizes_from_data(node)):
            scope.graph.erase_node(node)
        else:
            symbols.update(*(size.free_symbols for size in expressions(symbolic_values(node))))
