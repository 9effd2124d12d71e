"""`split_program`, which splits a program into the stages of a pipeline.

It finds the cuts (`cuts.py`), works out what each stage holds and receives (`plan.py`), refuses
cuts that would change the result (`hazards.py`), and writes each stage (`graph.py`, `guards.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._errors import require_type
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._partition.cuts import find_cuts, inline_cut_calls
from exportkit._partition.graph import StageGraph
from exportkit._partition.guards import guards_for
from exportkit._partition.hazards import refuse_hazards
from exportkit._partition.pieces import adding_no_guards, example_like, widen_new_ranges_
from exportkit._partition.plan import StagePlan
from exportkit._program.rebuild import Interface, build_program, interface_of
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._torch.shapes.fake import FakeTensorMode


def split_program(
    program: ExportedProgram, at: Iterable[str] | Callable[[Node], object]
) -> tuple[ExportedProgram, ...]:
    """Split a program into stages that compute the same when each feeds the next.

    The first stage takes the program's inputs, and the last returns the program's result. In
    between, each stage takes the tuple of contiguous tensors that the one before it returns, as
    `torch.distributed.pipelining` expects. A stage holds only the state that it uses.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
        >>> x = torch.ones(4, 2)
        >>> first, second = ek.split_program(torch.export.export(model, (x,)), at=["1"])
        >>> list(second.state_dict)
        ['1.weight', '1.bias']
        >>> torch.equal(second.module()(*first.module()(x)), model(x))
        True

    Args:
        program: The program, which is neither changed nor run. The stages share its weights, and
            have their own copies of the state that they mutate.
        at: The names of submodules, each of which starts a stage at its first node. Or a function
            that says whether a node starts a stage.

    Returns:
        The stages, in the order in which they run.

    Raises:
        GraphError: A name is unknown, or a cut would change what the program does, for instance
            because a mutated buffer is used on both sides.
    """
    advice = "export the model first, or use split_sequential for a GraphModule"
    require_type("program", program, ExportedProgram, advice=advice)
    require_type("at", at, Iterable, Callable)
    if not callable(at):
        at = [at] if isinstance(at, str) else list(at)
        if not all(isinstance(name, str) for name in at):
            raise TypeError(f"`at` takes submodule names or a function of a node, got {at!r}")
        program = inline_cut_calls(program, at)
    plan = StagePlan(program, find_cuts(program, at))
    refuse_hazards(plan)
    names = [node.name for node in program.graph.nodes]
    mode = detect_fake_mode(program) or FakeTensorMode()
    with adding_no_guards(mode):
        graphs = [StageGraph(plan, index, names, mode) for index in range(len(plan.stages))]
    return tuple(_build_stage(program, plan, index, graph) for index, graph in enumerate(graphs))


def _build_stage(
    program: ExportedProgram, plan: StagePlan, index: int, graph: StageGraph
) -> ExportedProgram:
    whole = interface = interface_of(program)
    if index > 0:
        example = tuple(example_like(node.meta["val"], program) for node in graph.inputs)
        interface = Interface((example, {}), guards_for(program, plan.inputs, graph.inputs))
    interface = replace(interface, out_spec=whole.out_spec if index == plan.cuts.last else None)
    updates = [spec for spec, _ in plan.stages[index].updates]
    stage = build_program(program, graph.graph, interface, updates=updates)
    copy_mutated_state_(stage)
    widen_new_ranges_(stage, program, graph.inputs)
    return stage
