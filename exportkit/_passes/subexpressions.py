"""Replacing an op that repeats an earlier one by the result of that one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._graph.calls import replace_call_
from exportkit._graph.types.recorded import expressions, sizes_from_data, symbolic_values
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.runner import run_pass
from exportkit._passes.framework.scope import Scope
from exportkit._passes.framework.sharing import Sharing


def eliminate_common_subexpressions(program: ExportedProgram) -> ExportedProgram:
    """Return a program in which an op that repeats an earlier one uses that one's result.

    Examples:
        >>> class Twice(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.sin() * x.sin()
        >>> program = torch.export.export(Twice(), (torch.ones(3),))
        >>> [node.name for node in ek.eliminate_common_subexpressions(program).graph.nodes]
        ['x', 'sin', 'mul', 'output']

    Two calls stay apart if they are random or have effects, if an input is written between them,
    if either result is written later, or if merging them would make two outputs share memory.

    Args:
        program: The program, which is not changed.

    Returns:
        The new program.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        GraphError: The program's graph was edited without a call of `sync_signature_`, or the
            program has let go of its weights.
    """
    return run_pass(program, merge_subexpressions_)


def merge_subexpressions_(scope: Scope) -> bool:
    """The step that merges each call into the latest equal one before it, where that is safe."""
    changed = False
    sharing = Sharing(scope)
    latest: dict[Hashable, Node] = {}
    for node in list(scope.graph.nodes):
        effects = scope.memory.effects[node]
        if effects.switches_mode:
            latest.clear()
        # An op such as `nonzero` stays, because later shapes use the symbol that it defines.
        if node.op != "call_function" or not effects.pure or sizes_from_data(node):
            continue
        key = _key(node)
        earlier = latest.get(key)
        if (
            earlier is not None
            and not any(
                sharing.is_written_after(value, earlier, node)
                for value in (earlier, *node.all_input_nodes)
            )
            and sharing.try_merge(node, earlier)
        ):
            replace_call_(node, earlier)
            changed = True
        else:
            latest[key] = node
    return changed


def _key(node: Node) -> Hashable:
    """A key that is equal for calls of one op with the same arguments and the same result sizes."""
    arguments = arguments_of(node) or (node.args, node.kwargs)
    return node.target, _hashable(arguments), expressions(symbolic_values(node))


def _hashable(argument: Any) -> Hashable:
    if isinstance(argument, dict):
        return _hashable(list(argument.items()))
    if isinstance(argument, tuple | list):
        return tuple(map(_hashable, argument))
    if isinstance(argument, Node):
        return (Node, argument.target) if argument.op == "get_attr" else argument
    # Python holds 1, 1.0 and True to be equal, and 0.0 and -0.0 too. Ops do not.
    if isinstance(argument, int | float | complex | slice):
        return repr(argument)
    kind: object = type(argument)
    return kind, argument if isinstance(argument, Hashable) else id(argument)
