"""`partition`, which makes programs of the graphs that the rest of this folder works out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import GraphModule, Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.calls import op_name
from exportkit._graph.copy import copy_graph
from exportkit._graph.stacks import module_name, stack_of, with_parents
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.walk import all_nodes, placeholders
from exportkit._partition.guards import guards_for
from exportkit._partition.parts.graphs import OuterGraph
from exportkit._partition.parts.plan import plan_parts
from exportkit._partition.parts.result import Partition, UnsupportedOp
from exportkit._partition.parts.rules import Reasons
from exportkit._partition.pieces import (
    adding_no_guards,
    dense_like,
    example_like,
    widen_new_ranges_,
)
from exportkit._program.rebuild import Interface, build_program, interface_of
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._program.state.lookup import MUTATIONS, input_specs, memory_of, state_specs
from exportkit._torch.programs import with_parts
from exportkit._torch.shapes.fake import FakeTensorMode, unset_fake_temporarily
from exportkit._torch.shapes.symbols import typical_size


def partition(program: ExportedProgram, supported: Callable[[Node], object]) -> Partition:
    """Group the nodes that a back end supports into as few programs as possible.

    Examples:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 1), nn.ReLU())
        >>> program = ek.export(model, (torch.ones(4, 2),))
        >>> result = ek.partition(program, lambda node: node.target != torch.ops.aten.gelu.default)
        >>> print(result)
        2 parts, and 1 call outside
          aten.gelu.default: 1 call in 1 (it is not supported)
        >>> list(result.parts[1].state_dict)
        ['2.weight', '2.bias']

    A part holds only supported calls, and the weights that they read. It writes neither to its
    inputs nor to any state, so a supported call that would do so stays outside, as does one with a
    side effect. Writes, random draws and side effects keep their order.

    Args:
        program: The program, which is neither changed nor run.
        supported: Whether the back end can run a call. It is asked about each `call_function` node
            but `getitem`, which goes with the call whose result it picks. An op such as `cond`
            goes into a part only if every call in its bodies is supported too.

    Returns:
        The parts, the program that calls them, and what stayed outside. They share the weights
        that are never mutated with `program`.

    Raises:
        TypeError: `program` is not an `ExportedProgram`, or `supported` is not callable.
        GraphError: The program computes gradients, or its signature does not match its graph.
    """
    require_type("program", program, ExportedProgram)
    require_type("supported", supported, Callable)
    results = program.graph_signature.output_specs
    updates = [spec for spec in results if spec.kind is not OutputKind.USER_OUTPUT]
    if any(spec.kind not in (*MUTATIONS, OutputKind.TOKEN) for spec in updates):
        raise GraphError("a program that computes gradients cannot be partitioned")
    memory, state = memory_of(program, inputs_may_alias=True), state_specs(program)
    tensors = (node for node, spec in state.items() if spec.kind is not InputKind.CUSTOM_OBJ)
    weights = {node for node in tensors if not memory.is_written(node)}
    borders, outside = plan_parts(program.graph, memory, supported, state, weights)
    paths = [*program.state_dict, *program.constants, *(e.fqn for e in program.module_call_graph)]
    taken = {path.partition(".")[0] for path in paths}
    with unset_fake_temporarily(), torch.inference_mode(False):
        outer = OuterGraph(program.graph_module, borders, weights, taken)
        parts = tuple(map(_PartBuilder(program, weights).build, outer.bodies))
        root = nn.Module()
        vars(root).update(outer.attributes)
        whole = build_program(
            program, outer.graph, interface_of(program), updates=updates, root=root
        )
        copy_mutated_state_(whole)
    return Partition(program=whole, parts=parts, unsupported=tuple(_entries(outside)))


class _PartBuilder:
    """Makes the program of a part, in time that depends on the size of that part alone."""

    def __init__(self, program: ExportedProgram, weights: set[Node]) -> None:
        specs = input_specs(program)
        self._program = program
        self._mode = detect_fake_mode(program) or FakeTensorMode()
        self._weights = {node.name: specs[node] for node in weights}
        self._inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        self._modules = {entry.fqn: at for at, entry in enumerate(program.module_call_graph)}

    def build(self, body: GraphModule) -> ExportedProgram:
        graph, source = copy_graph(body.graph), self._source_for(body)
        inputs = [node for node in placeholders(graph) if node.name not in self._weights]
        example = tuple(self._example(node, source) for node in inputs)
        interface = Interface((example, {}), guards_for(self._program, self._inputs, inputs))
        part = build_program(source, graph, interface, root=body)
        widen_new_ranges_(part, source, inputs)
        return part

    def _example(self, node: Node, source: ExportedProgram) -> torch.Tensor | int:
        """An example for an input, whose recorded type becomes that of a tensor of its own."""
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            return typical_size(value)
        with self._mode, adding_no_guards(self._mode):
            node.meta["val"] = dense_like(value, value.shape)
        return example_like(value, source)

    def _source_for(self, body: GraphModule) -> ExportedProgram:
        """The whole program, less the state and the modules that this part does not use."""
        program = self._program
        names = (node.name for node in placeholders(body.graph))
        specs = [self._weights[name] for name in names if name in self._weights]
        held = [str(spec.target) for spec in specs]
        paths = {path for node in all_nodes(body) for path, _ in stack_of(node).values()}
        used = {parent for path in (*paths, *held) for parent in with_parents(path)}
        modules = sorted(filter(None, used & self._modules.keys()), key=self._modules.__getitem__)
        return with_parts(
            program,
            graph_signature=ExportGraphSignature(specs, []),
            state_dict={n: program.state_dict[n] for n in held if n in program.state_dict},
            constants={n: program.constants[n] for n in held if n in program.constants},
            module_call_graph=[program.module_call_graph[0], *map(ModuleCallEntry, modules)],
        )


def _entries(outside: Reasons) -> Iterator[UnsupportedOp]:
    groups = defaultdict(list)
    for node in sorted(outside):
        groups[op_name(node), module_name(node), outside[node]].append(node.name)
    for (op, module, reason), names in groups.items():
        yield UnsupportedOp(op=op, module=module, nodes=tuple(names), reason=reason)
