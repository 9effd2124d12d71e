"""Reading the spec of a live ExportedProgram."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, CustomObjArgument, InputKind, OutputKind

from exportkit._contract import containers
from exportkit._contract.limits.analysis import Analysis
from exportkit._contract.read.aliases import (
    example_leaves,
    find_aliases,
    refuse_weights_as_examples,
)
from exportkit._contract.read.conditions import Recorded, make_spec
from exportkit._contract.read.notes import with_notes
from exportkit._contract.read.outputs import with_outputs
from exportkit._contract.read.program_graph import program_graph
from exportkit._contract.spec import (
    ROOT_DEPTH,
    ConstantLeaf,
    ContainerNode,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    SpecNode,
    TensorLeaf,
    Unsaved,
    ValueCounter,
    input_paths,
)
from exportkit._errors import (
    UnsupportedError,
    UnsupportedTypeError,
    require_type,
)
from exportkit._formats.type_names import MAPPINGS, SEQUENCES, plain_name
from exportkit._graph.bodies import bodies_of
from exportkit._graph.walk import outputs
from exportkit._program.dims import dim_names
from exportkit._program.leaks import refuse_leaked_constants
from exportkit._program.notes import notes_of
from exportkit._program.parameters import positional_names
from exportkit._symbolic.expressions import Expr
from exportkit._symbolic.intervals import Interval
from exportkit._symbolic.parse import parse
from exportkit._text import torch_name
from exportkit._torch.higher_order import ALWAYS_RUN
from exportkit._torch.operators import ASSERT_SCALAR, higher_order_name
from exportkit._torch.programs import guards_of
from exportkit._torch.shapes.symbols import (
    example_of,
    expression,
    first_expression,
)
from exportkit._torch.storage import inner_tensors
from exportkit._torch.trees import nodes
from exportkit._torch.trees.pytree import pytree


def read_program(program: ExportedProgram) -> Analysis:
    """What the program records about its inputs, and the limits that its graph puts on them."""
    require_type("program", program, ExportedProgram, error=UnsupportedTypeError)
    signature = program.module_call_graph[0].signature if program.module_call_graph else None
    if signature is None:
        raise UnsupportedError(
            "the program does not record how it is called; make it with torch.export.export"
        )
    refuse_leaked_constants(program)
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = {
        node: spec.arg
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    }
    reader = _LeafReader(program)
    examples = example_leaves(program, len(inputs)) or [None] * len(inputs)
    found = map(reader.leaf, inputs, inputs.values(), examples)
    call = _TreeReader(found).node(signature.in_spec, program.example_inputs, ROOT_DEPTH)
    arguments = containers.arguments_of(call, signature.forward_arg_names)
    arguments = with_notes(arguments, notes_of(program))
    refuse_weights_as_examples(program, arguments, examples)
    recorded = Recorded(
        ranges=reader.ranges,
        guards=guards_of(program),
        assertions=list(_assertions(program.graph_module)),
        names=dim_names(program),
        examples=reader.examples,
        inner_shapes={
            (index, *attributes): reader.inner_shape(inner)
            for index, node in enumerate(inputs)
            for attributes, inner in inner_tensors(node.meta.get("val"))
        },
    )
    has_keywords = any(argument.keyword for argument in arguments)
    spec, dims = make_spec(arguments, recorded)
    spec = replace(
        spec,
        positional_names=positional_names(program) if has_keywords else (),
        aliases=find_aliases(program, arguments, list(inputs)),
    )
    spec = with_outputs(spec, lambda: _outputs(program, signature.out_spec), dims)
    return Analysis(spec, program_graph(program, input_paths(arguments)), dims)


def structure_of(value: Any) -> SpecNode:
    """The structure and the constants of a real value. Its tensors are given no shapes."""
    leaves, structure = pytree.tree_flatten(value)
    found = (
        TensorLeaf(torch_name(x.dtype), str(x.device), torch_name(x.layout), ())
        if isinstance(x, torch.Tensor)
        else ConstantLeaf.of(x)
        for x in leaves
    )
    return _TreeReader(found).node(structure, value, 0)


def _outputs(program: ExportedProgram, structure: Any) -> SpecNode:
    reader, specs = _LeafReader(program), program.graph_signature.output_specs
    found = [
        reader.leaf(result, spec.arg, None)
        if isinstance(result, fx.Node)
        else ConstantLeaf.of(result)
        for result, spec in zip(outputs(program.graph), specs, strict=True)
        if spec.kind is OutputKind.USER_OUTPUT
    ]
    if len(found) != structure.num_leaves:
        raise UnsupportedError("the graph's outputs do not fill the structure of the result")
    return _TreeReader(iter(found)).node(structure, None, 0)


class _LeafReader:
    def __init__(self, program: ExportedProgram) -> None:
        self._limits = {key: _interval(value) for key, value in program.range_constraints.items()}
        self._parse = cache(lambda expr: parse(sympy.srepr(expr)))
        self.ranges = [(sympy.srepr(key), limits) for key, limits in self._limits.items()]
        self.examples: dict[Expr, int] = {}

    def leaf(self, node: fx.Node, argument: object, example: object) -> Leaf:
        value = node.meta.get("val")
        if isinstance(argument, ConstantArgument):
            return ConstantLeaf.of(argument.value)
        if isinstance(argument, CustomObjArgument):
            # Tracing fakes an object that the graph takes, and builds any other in, as an enum.
            taken = nodes.is_object_stand_in(value) or isinstance(value, CustomObjArgument)
            return ObjectLeaf(argument.class_fqn) if taken else ConstantLeaf.of(value)
        if isinstance(value, torch.Tensor):
            # Loading makes the fake value of a sparse tensor dense, but not its example.
            layout = example.layout if isinstance(example, torch.Tensor) else value.layout
            return self._tensor(node.name, value, layout)
        if isinstance(value, torch.SymInt):
            size = self._size(value)
            return ConstantLeaf.of(size) if isinstance(size, int) else NumberLeaf("int", size)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return NumberLeaf("float" if isinstance(value, torch.SymFloat) else "bool")
        if isinstance(value, int | float):
            return ConstantLeaf.of(value)
        raise UnsupportedError(
            f"the input {node.name} has no example value in meta['val']; export the model again"
        )

    def inner_shape(self, value: torch.Tensor) -> tuple[Expr, ...]:
        return tuple(map(self._expression, value.shape))

    def _expression(self, size: int | torch.SymInt) -> Expr:
        return size if isinstance(size, int) else self._parse(expression(size))

    def _tensor(self, name: str, value: torch.Tensor, layout: torch.layout) -> TensorLeaf:
        if value.is_nested:
            raise UnsupportedError(
                f"the input {name} is a nested tensor; pass its values and offsets instead"
            )
        strides = value.stride() if layout is value.layout is torch.strided else ()
        return TensorLeaf(
            dtype=torch_name(value.dtype),
            device=str(value.device),
            layout=torch_name(layout),
            shape=tuple(map(self._size, value.shape)),
            strides=tuple(map(self._expression, strides)),
        )

    def _size(self, size: int | torch.SymInt) -> Expr:
        if isinstance(size, int):
            return size
        current, first = expression(size), first_expression(size)
        # Loading replaces a symbol that equals another size, and leaves its range behind.
        if first != current and first in self._limits:
            self.ranges.append((sympy.srepr(current), self._limits[first]))
        expr: Expr = self._parse(current)
        if isinstance(hint := example_of(size), int):
            self.examples.setdefault(expr, hint)
        return expr


class _TreeReader:
    def __init__(self, leaves: Iterator[Leaf]) -> None:
        self._leaves = leaves
        self._counter = ValueCounter()

    def node(self, tree: Any, example: Any, depth: int) -> SpecNode:
        """The spec of a TreeSpec. The example, if there is one, names a custom node's children."""
        self._counter.count(depth)
        if tree.is_leaf():
            return next(self._leaves)
        examples = _children_of(example, tree)
        children = tuple(
            self.node(child, value, depth + 1)
            for child, value in zip(tree.children(), examples, strict=True)
        )
        node = _container(tree, children)
        is_known = type(example) is tree.type and nodes.is_node(example)
        if is_known and isinstance(node, ContainerNode) and node.kind == "custom":
            keys, attributes = nodes.child_keys(example) or (node.keys, False)
            if len(set(keys)) == len(children):
                return replace(node, keys=keys, attributes=attributes)
        return node


def _children_of(example: Any, tree: Any) -> list[Any]:
    values: list[Any] = []
    if isinstance(example, tuple | list):
        values = list(example)
    elif type(example) is dict and tree.type is dict:
        values = [example.get(containers.saved_key(key)) for key in tree.context]
    elif nodes.is_node(example):
        values = nodes.open_node(example)[0]
    return values if len(values) == tree.num_children else [None] * tree.num_children


def _container(tree: Any, children: tuple[SpecNode, ...]) -> SpecNode:
    if isinstance(tree.type, type) and issubclass(tree.type, torch.nn.Module):
        raise UnsupportedError(
            f"an input is a module, {tree.type.__name__}, whose code a contract cannot check; "
            "make it a submodule of the model, or pass its tensors"
        )
    if tree.type is collections.namedtuple:
        return containers.record(nodes.type_name(tree.context), tree.context._fields, children)
    name = plain_name(nodes.type_name(tree.type))
    if name in SEQUENCES:
        return containers.sequence(name, children)
    if name in MAPPINGS:
        keys = tree.context[1] if tree.type is collections.defaultdict else tree.context
        return containers.mapping(name, map(containers.saved_key, keys), children)
    try:
        return containers.registered(name, nodes.saved_context(tree.type, tree.context), children)
    except TypeError:
        node = containers.sequence(name, children)
        return replace(node, kind="custom", context=Unsaved(tree.context))


def _interval(limits: Any) -> Interval:
    low, high = limits.lower, limits.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def _assertions(module: fx.GraphModule) -> Iterator[str]:
    """The conditions of the run-time assertions that every call reaches."""
    for node in module.graph.nodes:
        if node.target is ASSERT_SCALAR:
            test = node.args[0].meta.get("val") if isinstance(node.args[0], fx.Node) else None
            if isinstance(test, torch.SymBool):
                yield sympy.srepr(expression(test))
        elif higher_order_name(node.target) in ALWAYS_RUN:
            for body in bodies_of(node):
                yield from _assertions(body.module)
