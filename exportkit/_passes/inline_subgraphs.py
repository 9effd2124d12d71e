"""Replacing each `invoke_subgraph` call by a copy of its body."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._errors import UnsupportedError
from exportkit._graph.bodies import bodies_of
from exportkit._passes.framework.runner import ProgramStep, run_pass
from exportkit._program.inline_calls import inline_calls_, lift_tensors_
from exportkit._torch.operators import higher_order_name


def inline_subgraphs(program: ExportedProgram) -> ExportedProgram:
    """Return a program without `invoke_subgraph`, for a back end that cannot call subgraphs.

    Examples:
        >>> from torch import nn
        >>> layers = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU()) for _ in range(6)]
        >>> program = torch.export.export(nn.Sequential(*layers), (torch.ones(2, 4),))
        >>> flat = ek.inline_subgraphs(ek.deduplicate_subgraphs(program))
        >>> [n.target for n in flat.graph.nodes] == [n.target for n in program.graph.nodes]
        True

    It undoes `deduplicate_subgraphs`, and inlines the calls that
    `torch.compiler.nested_compile_region` makes too. Calls at any depth are inlined. Other
    higher-order ops, such as `cond`, stay.

    Args:
        program: The program. It is not changed.

    Returns:
        A program that computes the same and shares the weights that it does not mutate.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        UnsupportedError: Another op wraps a call. `run_decompositions` does that to a call that
            mutates its inputs.
    """
    return run_pass(program, ProgramStep(_inline_all_calls_))


def _inline_all_calls_(program: ExportedProgram) -> bool:
    changed = _inline_under_(program.graph_module, done=set())
    if changed:
        lift_tensors_(program)
    return changed


def _inline_under_(module: GraphModule, done: set[GraphModule]) -> bool:
    """Inline the innermost calls first, so that a body has no calls left when it is copied."""
    done.add(module)
    changed = False
    for node in module.graph.nodes:
        if "invoke_subgraph" in map(higher_order_name, node.args):
            raise UnsupportedError(
                f"node '{node.name}' wraps an invoke_subgraph call, which cannot be inlined there. "
                "Call inline_subgraphs before run_decompositions."
            )
        for body in bodies_of(node):
            if body.module not in done:
                changed |= _inline_under_(body.module, done)
    calls = [n for n in module.graph.nodes if higher_order_name(n.target) == "invoke_subgraph"]
    inline_calls_(module, calls)
    return changed or bool(calls)
