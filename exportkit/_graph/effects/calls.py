"""The effects of a single call of an op or a Python function, worked out from its schema.

The tables here correct the schemas that leave an effect out. To ask about a node, which may also
call bodies, use `memory.effects_of`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.walk import flatten
from exportkit._torch.operators import (
    Schema,
    has_registered_effect,
    higher_order_name,
    schema_of,
    switches_mode,
)
from exportkit._torch.shapes.symbols import SYMBOLIC
from exportkit._torch.spellings import DROPOUTS, UPDATES_STATISTICS


@dataclass(frozen=True)
class Effects:
    """What a node may do besides computing its result. When in doubt, a field says that it does.

    Attributes:
        mutates: The inputs whose values, shape or strides it may change.
        aliases: The inputs with which its result may share memory.
        random: It may draw random numbers, so two equal calls may differ.
        asserts: Its purpose is to raise an error when a condition fails.
        effectful: It may have a side effect other than on tensors, so it must not be removed or
            reordered. It may print, use a token or a custom object, switch a mode, or be unknown.
        switches_mode: It may change the grad, autocast or functorch mode of later nodes.
    """

    mutates: frozenset[Node] = frozenset()
    aliases: frozenset[Node] = frozenset()
    random: bool = False
    asserts: bool = False
    effectful: bool = False
    switches_mode: bool = False

    @property
    def pure(self) -> bool:
        """Whether the node has no side effect, and its result depends on its inputs alone."""
        return not (self.mutates or self.random or self.asserts or self.effectful)

    def __or__(self, other: Effects) -> Effects:
        return Effects(**{name: value | vars(other)[name] for name, value in vars(self).items()})


_ARITHMETIC = frozenset(
    {
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
        *(operator.mod, operator.pow, operator.neg, operator.abs, operator.matmul),
        *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(operator.and_, operator.or_, operator.xor, operator.not_, operator.invert),
        *(operator.lshift, operator.rshift, math.ceil, math.floor, math.trunc, round),
        *(torch.sym_int, torch.sym_float, torch.sym_ite, torch.sym_max, torch.sym_min),
        *(torch.sym_not, torch.sym_sum, vars(torch)["sym_sqrt"]),
    }
)
# The libraries that tag all their random ops. An op of any other library counts as random.
_TAGGED_NAMESPACES = {"aten", "prims", "quantized", "quantized_decomposed"}
_COLLECTIVE_NAMESPACES = {"c10d", "c10d_functional", "_c10d_functional", "_dtensor"}
_ASSERTION_PREFIXES = (
    "_assert",
    "_functional_assert",
    "_linalg_check",
    "_validate",
    "sym_constrain_range",
)

# ATen ops that may return an argument, or a view of one, though their schemas do not say so.
_RETURNS_FIRST_ARGUMENT = {
    *DROPOUTS,
    *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "cartesian_prod", "meshgrid"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view", "sum_to_size"),
    *("flatten_dense_tensors", "unflatten_dense_tensors", "_reshape_from_tensor"),
    *("type_as", "chalf", "conj_physical", "data", "dequantize", "lift", "to_dense", "_to_cpu"),
    *("_add_batch_dim", "_remove_batch_dim", "_saturate_weight_to_fp16"),
}
_RETURNS_ANY_ARGUMENT = {
    *("set_", "set_data", "histogramdd", "_pack_padded_sequence", "_pad_packed_sequence"),
}

# ATen ops that address the storage behind their first argument, and not only its elements.
READS_STORAGE = {
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "is_set_to"),
    *("_reshape_alias", "_reshape_alias_copy", "resize_", "resize_as_"),
    *("sym_stride", "sym_storage_offset"),
}
_SCALARS = (int, float, complex, str, *SYMBOLIC, type(None))


def holds_memory(node: Node) -> bool:
    """Whether the node's value may be or contain a tensor or an object."""
    return "val" not in node.meta or not isinstance(node.meta["val"], _SCALARS)


def memory_inputs(arguments: Any) -> frozenset[Node]:
    """The nodes in these arguments that may hold memory."""
    return frozenset(a for a in flatten(arguments) if isinstance(a, Node) and holds_memory(a))


def unknown_effects(arguments: Any) -> Effects:
    """The effects of a call that may do anything with these arguments."""
    inputs = memory_inputs(arguments)
    return Effects(inputs, inputs, random=True, effectful=True, switches_mode=True)


def call_effects(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effects:
    """The effects of `function(*args, **kwargs)`, where the arguments may be nodes."""
    if (schema := schema_of(function)) is not None and not schema.takes_object:
        effects = _operator_effects(schema, schema.bind(args, kwargs))
        return replace(effects, effectful=True) if has_registered_effect(function) else effects
    if function is operator.getitem:
        return Effects(aliases=memory_inputs(args[0]))
    if function in _ARITHMETIC:
        return Effects()
    if switches_mode(function):
        return Effects(aliases=memory_inputs(args), effectful=True, switches_mode=True)
    match higher_order_name(function):
        case "auto_functionalized" | "auto_functionalized_v2" | "out_dtype" if schema_of(args[0]):
            inner = call_effects(args[0], (), {})
            return replace(inner, mutates=frozenset(), aliases=frozenset())
        case "print":
            return Effects(effectful=True)
    return unknown_effects((args, kwargs))


def _operator_effects(schema: Schema, arguments: dict[str, Any]) -> Effects:
    asserts = schema.namespace == "aten" and schema.name.startswith(_ASSERTION_PREFIXES)
    return Effects(
        mutates=memory_inputs([arguments[name] for name in _written_arguments(schema, arguments)]),
        aliases=memory_inputs([arguments[name] for name in _aliased_arguments(schema, arguments)]),
        random=schema.namespace not in _TAGGED_NAMESPACES
        or _draws_random_numbers(schema, arguments),
        asserts=asserts,
        effectful=schema.namespace in _COLLECTIVE_NAMESPACES
        or (schema.returns_nothing and not schema.written and not asserts),
    )


def _written_arguments(schema: Schema, arguments: dict[str, Any]) -> Sequence[str]:
    if schema.namespace == "c10d":
        return list(arguments)
    if schema.namespace != "aten":
        return schema.written
    if schema.name in UPDATES_STATISTICS and arguments.get(UPDATES_STATISTICS[schema.name], True):
        return (*schema.written, "running_mean", "running_var")
    is_dropout = schema.name.removesuffix("_") in DROPOUTS
    idle_dropout = is_dropout and not _draws_random_numbers(schema, arguments)
    return () if idle_dropout or schema.name == "detach_" else schema.written


def _aliased_arguments(schema: Schema, arguments: dict[str, Any]) -> Sequence[str]:
    if schema.namespace != "aten":
        undeclared = schema.composite or schema.namespace in _COLLECTIVE_NAMESPACES
        return list(arguments) if undeclared else schema.returned
    if schema.name in ("to", "type_as") and _is_sure_to_copy(arguments):
        return ()
    if schema.name in _RETURNS_FIRST_ARGUMENT:
        return (next(iter(arguments)), *schema.returned)
    if schema.name in _RETURNS_ANY_ARGUMENT or "sparse" in schema.name:
        return list(arguments)
    if schema.name == "einsum" and len(flatten(arguments["tensors"])) == 1:
        return ("tensors",)
    return schema.returned


def _is_sure_to_copy(arguments: dict[str, Any]) -> bool:
    """Whether a call of `to` or `type_as` is sure to make a copy."""
    before = _dtype(arguments["self"])
    after = arguments.get("dtype") or _dtype(arguments.get("other"))
    known = isinstance(before, torch.dtype) and isinstance(after, torch.dtype)
    return arguments.get("copy") is True or (known and before != after)


def _dtype(argument: Any) -> object:
    return getattr(argument.meta.get("val"), "dtype", None) if isinstance(argument, Node) else None


def _draws_random_numbers(schema: Schema, arguments: dict[str, Any]) -> bool:
    if not schema.seeded or any(arguments.get(flag) is False for flag in ("train", "training")):
        return False
    rates = ("p",) if schema.name.removesuffix("_") in DROPOUTS else ("dropout_p", "dropout")
    return not any(arguments.get(rate) == 0 for rate in rates)
