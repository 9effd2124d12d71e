"""Removing the nodes and weights that have no effect on what a program does."""

from __future__ import annotations

from torch.export import ExportedProgram

from exportkit._graph.types.recorded import expressions, sizes_from_data, symbolic_values
from exportkit._passes.assertions import drop_proven_assertions_
from exportkit._passes.framework.runner import run_pass
from exportkit._passes.framework.scope import ProgramScope, Scope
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

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        GraphError: The program's graph was edited without a call of `sync_signature_`, or the
            program has let go of its weights.
    """
    return run_pass(program, prune_)


def prune_(scope: Scope) -> bool:
    """The step that does all the pruning, with one analysis of the graph."""
    if isinstance(scope, ProgramScope):
        scope.remove_unused_state_()
    return drop_proven_assertions_(scope) | drop_no_ops_(scope) | drop_dead_code_(scope)


def drop_dead_code_(scope: Scope) -> bool:
    """The step that drops the pure nodes that nothing uses."""
    # An unused op such as `nonzero` stays if it defines a symbol that a later node's shape has.
    symbols: set[object] = set()
    changed = False
    for node in reversed(scope.graph.nodes):
        unused = node.op not in ("placeholder", "output") and not node.users
        if unused and scope.memory.effects[node].pure and symbols.isdisjoint(sizes_from_data(node)):
            scope.graph.erase_node(node)
            changed = True
        else:
            symbols.update(*(size.free_symbols for size in expressions(symbolic_values(node))))
    return changed
