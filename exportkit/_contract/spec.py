"""What a program records about its calls, as plain immutable data: no graph, weights or torch.

The inputs, like the outputs, form a tree of containers, whose *leaves* are tensors, numbers,
constants and objects. A *path* names a place in that tree as a user would type it, such as
`batch['image']`.

The contract file stores the fields of a leaf under their own names. Give a new field a default, so
that older files and pickles open, and add it to the schema in `json/`.
"""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from exportkit._errors import UnsupportedError
from exportkit._formats import constants
from exportkit._formats.layout import label
from exportkit._stored import stored
from exportkit._symbolic.expressions import Condition, Expr

MAX_VALUES = 20_000
"""The most containers and leaves that the inputs may hold."""

MAX_NESTING = 64

ROOT_DEPTH = -2
"""The depth of torch's pair `(args, kwargs)`, which puts the arguments themselves at depth 0."""

FROM_DATA = "?"
"""The size of an output where it depends on the values in tensors."""

CODES = (
    *("signature", "structure", "type", "rank", "dtype", "device", "layout"),
    *("size", "range", "guard", "value", "aliased", "element"),
)


@stored
@dataclass(frozen=True)
class TensorLeaf:
    """A tensor. Its dtype, device and layout have torch's names, such as `float32`."""

    dtype: str
    device: str
    layout: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr | None, ...] = ()
    """Empty unless the layout is strided. None is a stride that the sizes do not determine."""


@stored
@dataclass(frozen=True)
class NumberLeaf:
    """A Python number that may differ from call to call."""

    type: Literal["int", "float", "bool"]
    size: Expr | None = None
    """For an int, its value in terms of the dims."""


@stored
@dataclass(frozen=True)
class ConstantLeaf:
    """A value that the program has built in."""

    text: str
    """The JSON text of the encoded value."""
    static: bool = False
    """Whether it is a static field of a class, which the graph does not take as an input."""

    @classmethod
    def of(cls, value: object) -> ConstantLeaf:
        return cls(json.dumps(constants.encode(value)))

    def __str__(self) -> str:
        return constants.describe(json.loads(self.text))


@stored
@dataclass(frozen=True)
class ObjectLeaf:
    """An instance of a custom class, which the graph takes whole."""

    type: str


@stored
@dataclass(frozen=True)
class Unsaved:
    """A pytree context that torch cannot save, and that is compared with `==`."""

    value: object


@stored
@dataclass(frozen=True)
class ContainerNode:
    kind: Literal["sequence", "mapping", "record", "custom"]
    """A record is a named tuple, a dataclass or a class that we registered. A custom node is opened
    by its flatten function."""
    type: str
    """The name under which torch saves the class, or else its `module.qualname`."""
    keys: tuple[Hashable, ...]
    """The index, key or `FieldName` of each child."""
    children: tuple[SpecNode, ...]
    context: str | Unsaved | None = None
    """For a custom node, the JSON text of the context that torch saves."""
    attributes: bool = False
    """Whether a path to a child is written `parent.key` rather than `parent[key]`."""

    def path_to(self, path: str, key: Hashable) -> str:
        if self.kind == "record" and isinstance(key, tuple):
            return f"{path}[{key_text(label(key))}]"
        return f"{path}.{key}" if self.attributes else f"{path}[{key_text(key)}]"

    def label(self, key: Hashable) -> Hashable:
        """What a user calls the child with this key."""
        return label(key) if self.kind == "record" else key


Leaf: TypeAlias = TensorLeaf | NumberLeaf | ConstantLeaf | ObjectLeaf
SpecNode: TypeAlias = Leaf | ContainerNode

LEAF_KINDS: dict[str, type[Leaf]] = {
    "tensor": TensorLeaf,
    "number": NumberLeaf,
    "constant": ConstantLeaf,
    "object": ObjectLeaf,
}
"""The name of each kind of leaf in a contract file."""


SIZE_FIELDS = ("shape", "strides", "size")
"""The fields of leaves that hold an expression, or a tuple of them. Any other is plain data."""


@stored
@dataclass(frozen=True)
class Shorthand:
    """Something that a call may give in place of an argument, and that `bind` writes out."""

    given: SpecNode | None
    """What the call gives, or None if it leaves the argument out. Its tensors are passed on."""
    fill: int | None = None
    """The value of each element of the tensors that are added, or None if they must be empty."""


@stored
@dataclass(frozen=True)
class NamedArgument:
    name: str
    keyword: bool
    value: SpecNode
    shorthands: tuple[Shorthand, ...] = ()


@stored
@dataclass(frozen=True)
class Dimension:
    name: str
    min: int | None
    max: int | None
    example: int | None = None
    assumed: bool = False
    """Whether `min` is the 2 that torch assumes of every dynamic size, and nobody asked for."""
    min_reason: str = ""
    max_reason: str = ""
    """What sets that end, if it is a limit that indexing puts on the dim."""


@stored
class Stretch(NamedTuple):
    """The elements `start:stop` along one axis, as Python reads such a slice."""

    axis: int
    start: int
    stop: int | None


@stored
@dataclass(frozen=True)
class ElementLimit:
    """The values that the elements of an integer tensor may have, both ends included."""

    path: str
    min: Expr | None
    max: Expr | None
    stretch: Stretch | None = None
    """The part of the tensor that the limit is about, or None for all of it."""
    ignore_index: int | None = None
    """A value outside the range that is allowed too."""
    offsets: bool = False
    """Whether the elements must also start at 0 and never decrease."""
    min_reason: str = ""
    max_reason: str = ""

    @cached_property
    def is_plain(self) -> bool:
        """Whether the two ends say all, for the whole tensor."""
        return self.stretch is None and self.ignore_index is None and not self.offsets


@stored
@dataclass(frozen=True)
class Alias:
    """Inputs that were one tensor at export, so that the graph reads only one of them."""

    paths: tuple[str, ...]
    mutated: bool = False
    """If the graph writes to it, equal tensors will not do: they must be the same one."""


@stored
@dataclass(frozen=True)
class Spec:
    arguments: tuple[NamedArgument, ...]
    """The positional ones, then those passed by keyword."""
    positional_names: tuple[str, ...] = ()
    """The parameter that each position fills, as far as that is known."""
    dims: tuple[Dimension, ...] = ()
    conditions: tuple[Condition, ...] = ()
    aliases: tuple[Alias, ...] = ()
    strict: bool = False
    ignore: frozenset[str] = frozenset()
    values: bool = False
    """Whether calls are held to `elements` and `safe_conditions`."""
    elements: tuple[ElementLimit, ...] = ()
    safe_conditions: tuple[Condition, ...] = ()
    """With `elements`, these keep every index in range, though some calls that break them run."""
    unproven: tuple[str, ...] | None = None
    """The ops that those do not vouch for. None if the graph was never analysed."""
    outputs: SpecNode | None = None
    """What a call returns, or None if that is not known. Its tensors have no strides."""
    assumptions: tuple[Condition, ...] = ()
    """The recorded shapes, of the outputs too, hold only if these do. See `limits/doubts.py`."""
    compiler_assumptions: tuple[Condition, ...] = ()
    """Compiled code is only known to be right if these hold too. See `limits/size_one.py`."""
    mutated_inputs: tuple[str, ...] | None = None
    """The paths of the inputs that a call may write. None if the graph was never analysed."""
    mutated_state: tuple[str, ...] = ()
    """The qualified names of the buffers and other weights that a call may write."""


def essence(spec: Spec) -> Spec:
    """The spec without its examples and reasons, and with its conditions in a fixed order."""

    def conditions(given: tuple[Condition, ...]) -> tuple[Condition, ...]:
        return tuple(sorted({replace(each, reason="") for each in given}, key=repr))

    return replace(
        spec,
        dims=tuple(replace(dim, example=None, min_reason="", max_reason="") for dim in spec.dims),
        conditions=conditions(spec.conditions),
        safe_conditions=conditions(spec.safe_conditions),
        assumptions=conditions(spec.assumptions),
        compiler_assumptions=conditions(spec.compiler_assumptions),
        elements=tuple(replace(limit, min_reason="", max_reason="") for limit in spec.elements),
        unproven=spec.unproven and ("some",),
    )


def key_text(key: Hashable) -> str:
    """A key as the user would type it."""
    return f"{type(key).__name__}.{key.name}" if isinstance(key, enum.Enum) else repr(key)


_WORD = re.compile(r"\w+")


def argument_path(name: str) -> str:
    return name if _WORD.fullmatch(name) else repr(name)


def nodes(arguments: tuple[NamedArgument, ...]) -> Iterator[tuple[str, SpecNode]]:
    """Each container and leaf with its path. A container comes before its children."""
    stack = [(argument_path(argument.name), argument.value) for argument in reversed(arguments)]
    while stack:
        path, node = stack.pop()
        yield path, node
        if isinstance(node, ContainerNode):
            paths = (node.path_to(path, key) for key in reversed(node.keys))
            stack.extend(zip(paths, reversed(node.children), strict=True))


def leaves(arguments: tuple[NamedArgument, ...]) -> Iterator[tuple[str, Leaf]]:
    """Each leaf with its path, in the order in which the graph takes them."""
    return ((path, node) for path, node in nodes(arguments) if not isinstance(node, ContainerNode))


def output_leaves(spec: Spec) -> dict[str, Leaf]:
    """Each leaf of the result by its path. There are none if the outputs are not known."""
    return dict(leaves(_as_arguments(spec.outputs)))


def output_nodes(spec: Spec) -> Iterator[tuple[str, SpecNode]]:
    return nodes(_as_arguments(spec.outputs))


def map_outputs(outputs: SpecNode | None, change: Callable[[Leaf], Leaf]) -> SpecNode | None:
    return next((each.value for each in map_leaves(_as_arguments(outputs), change)), None)


def _as_arguments(outputs: SpecNode | None) -> tuple[NamedArgument, ...]:
    return () if outputs is None else (NamedArgument("output", False, outputs),)


def positional_order(spec: Spec) -> tuple[str, ...]:
    """The parameter that each position of a call fills."""
    exported = tuple(argument.name for argument in spec.arguments if not argument.keyword)
    return spec.positional_names if spec.positional_names[: len(exported)] == exported else exported


def in_call_order(spec: Spec) -> tuple[NamedArgument, ...]:
    """The arguments as a positional call lists them, and then those that need a keyword."""
    places = {name: place for place, name in enumerate(positional_order(spec))}
    return tuple(sorted(spec.arguments, key=lambda each: places.get(each.name, len(places))))


def is_graph_input(leaf: Leaf) -> bool:
    return not (isinstance(leaf, ConstantLeaf) and leaf.static)


def input_paths(arguments: tuple[NamedArgument, ...]) -> list[str]:
    """The path of each input that the graph takes, in its order."""
    return [path for path, leaf in leaves(arguments) if is_graph_input(leaf)]


def sizes_of(leaf: Leaf) -> list[tuple[int | None, Expr]]:
    """The size of each axis of a tensor, or the value of a dynamic int with None for its axis."""
    if isinstance(leaf, TensorLeaf):
        return list(enumerate(leaf.shape))
    return [(None, leaf.size)] if isinstance(leaf, NumberLeaf) and leaf.size is not None else []


def map_sizes(leaf: Leaf, change: Callable[[Expr], Expr]) -> Leaf:
    """The leaf with each of its sizes and known strides changed."""
    if isinstance(leaf, TensorLeaf):
        strides = tuple(None if each is None else change(each) for each in leaf.strides)
        return replace(leaf, shape=tuple(map(change, leaf.shape)), strides=strides)
    if isinstance(leaf, NumberLeaf) and leaf.size is not None:
        return replace(leaf, size=change(leaf.size))
    return leaf


def map_leaves(
    arguments: tuple[NamedArgument, ...], change: Callable[[Leaf], Leaf]
) -> tuple[NamedArgument, ...]:
    def visit(node: SpecNode) -> SpecNode:
        if isinstance(node, ContainerNode):
            return replace(node, children=tuple(map(visit, node.children)))
        return change(node)

    return tuple(replace(argument, value=visit(argument.value)) for argument in arguments)


class ValueCounter:
    """Counts values as a reader meets them, and refuses as soon as a limit is passed."""

    def __init__(self) -> None:
        self._values = 0

    def count(self, depth: int) -> None:
        if depth < 0:
            return
        self._values += 1
        if self._values > MAX_VALUES:
            raise UnsupportedError(
                f"the inputs hold more than {MAX_VALUES:,} values, which is the limit; "
                "stack small tensors into larger ones"
            )
        if depth > MAX_NESTING:
            raise UnsupportedError(
                f"the inputs are nested more than {MAX_NESTING} levels deep, which is the limit; "
                "pass them in a flatter structure"
            )
