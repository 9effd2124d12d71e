"""Getting the result, the inner values and the written weights of a program from a back end."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from exportkit._compare.replay import CallOutcome, Replay, Seen, Slot, Tensors, result_nodes
from exportkit._errors import UnsupportedError
from exportkit._graph.copy import copy_graph
from exportkit._minify.predicates.api import Backend, run_backend
from exportkit._passes.add_outputs import add_outputs, copy_after_
from exportkit._passes.framework.runner import ProgramStep, run_pass
from exportkit._program.rebuild import Interface, build_program, copy_program
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._program.state.lookup import named_state, values_of
from exportkit._tensors.compare import from_numpy
from exportkit._tensors.copy import TensorCopier
from exportkit._text import counted
from exportkit._torch.generators import restoring_generators
from exportkit._torch.trees.pytree import pytree


def backend_outcome(
    backend: Backend, program: ExportedProgram, inputs: Sequence[Any]
) -> CallOutcome:
    """Run a back end on copies of a program and its flat inputs, all of which it may change."""
    copier = TensorCopier()
    args = _copies(inputs, copier)
    candidate = _with_positional_inputs(program, args)
    copy_mutated_state_(candidate)
    for state in (candidate.state_dict, candidate.constants):
        state.update({name: copier(x) for name, x in state.items() if torch.is_tensor(x)})
    with restoring_generators(), torch.no_grad():
        returned = run_backend(backend, candidate, args)
    # torch.compile writes the candidate's own weights. Another back end may keep them anywhere.
    shown = values_of(candidate) if isinstance(backend, str) else {}
    return CallOutcome(_results(returned, program), args, shown)


def backend_state(backend: Callable[..., Any], reference: Replay) -> dict[str, Any] | None:
    """The weights that the program writes, as the back end holds them after a call.

    The back end gets a program that also returns them as a call finds them, and that is called
    twice. The result is None if this raises, as it may when the first call has filled a cache.
    """
    state = named_state(reference.program).values()
    nodes = {x.name: x.node for x in state if x.mutated and x.kind != "object"}
    if not nodes:
        return {}

    def after_one_call(candidate: ExportedProgram, args: tuple[Any, ...]) -> Any:
        run = backend(candidate, args)
        run(*_copies(reference.inputs, TensorCopier()))
        return run

    program = add_outputs(reference.program, nodes.values())
    try:
        results = backend_outcome(after_one_call, program, reference.inputs).results
    except Exception:
        return None
    return dict(zip(nodes, results[-len(nodes) :], strict=True))


def backend_values(backend: Backend, reference: Replay) -> tuple[Seen, CallOutcome]:
    """The back end's tensors for each call, and the outcome of the run that returned them."""
    names: dict[tuple[Node, Slot], str] = {}

    def name_slots_(program: ExportedProgram) -> bool:
        nodes = dict(zip(reference.program.graph.nodes, program.graph.nodes, strict=True))
        for node, slots in reference.slots.items():
            for slot, holder in slots.items():
                if isinstance(slot, Node):
                    holder = copy_after_(nodes[node], nodes[holder])
                names[node, slot] = holder.name
        return True

    program = run_pass(reference.program, ProgramStep(name_slots_))
    added = list(dict.fromkeys(names.values()))
    outcome = backend_outcome(backend, add_outputs(program, added), reference.inputs)
    count = len(outcome.results) - len(added)
    values = dict(zip(added, outcome.results[count:], strict=True))
    seen: dict[Node, Tensors] = defaultdict(dict)
    for (node, slot), name in names.items():
        seen[node][slot] = values[name]
    return dict(seen), CallOutcome(outcome.results[:count], outcome.inputs)


def _copies(inputs: Sequence[Any], copier: TensorCopier) -> tuple[Any, ...]:
    return tuple(copier(x) if torch.is_tensor(x) else copy.deepcopy(x) for x in inputs)


def _with_positional_inputs(program: ExportedProgram, args: tuple[Any, ...]) -> ExportedProgram:
    """A copy that takes each leaf of its arguments by position, as `minify` gives a back end."""
    if program.call_spec.in_spec == pytree.tree_structure((args, {})):
        return copy_program(program)
    specs = program.graph_signature.output_specs
    return build_program(
        program,
        copy_graph(program.graph),
        Interface(example_inputs=(args, {}), out_spec=program.call_spec.out_spec),
        updates=[spec for spec in specs if spec.kind is not OutputKind.USER_OUTPUT],
    )


def _results(returned: Any, program: ExportedProgram) -> list[Any]:
    """The leaves of a back end's result.

    It may use other containers and NumPy arrays, and may leave out each None and string.
    """
    wanted = [x.meta.get("val") if isinstance(x, Node) else x for x in result_nodes(program)]
    leaves = list(filter(_is_computed, pytree.tree_leaves(returned)))
    if len(leaves) != (count := sum(map(_is_computed, wanted))):
        raise UnsupportedError(
            f"the back end returned {counted(len(leaves), 'value')} for a program that returns "
            f"{count:,}. It must compile the program that it is given, and return all its outputs."
        )
    remaining = iter(leaves)
    return [_as_kind_of(x, next(remaining)) if _is_computed(x) else x for x in wanted]


def _is_computed(leaf: Any) -> bool:
    return not isinstance(leaf, str | None)


def _as_kind_of(wanted: Any, leaf: Any) -> Any:
    if isinstance(wanted, torch.Tensor):
        return torch.as_tensor(from_numpy(leaf, wanted)).detach().to(wanted.device)
    return leaf.item() if hasattr(leaf, "item") else leaf
