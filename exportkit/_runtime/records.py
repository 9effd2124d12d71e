"""What a graph shows about each layer of the model that it was traced from.

A checked module has the model's weights but none of its code. It keeps a *record* of each layer, so
that it can tell whether `eval()`, a cast or a new layer would have made the model compute something
else. Records are pickled with the module, so they are plain data.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, TypedDict

import torch
from torch.fx import Graph, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.stacks import Stack, stack_in_call, stack_of
from exportkit._graph.walk import arguments_of, flatten
from exportkit._torch.operators import TO_COPY, higher_order_name, schema_of
from exportkit._torch.origins import called_function, is_from_a_block


class Record(TypedDict):
    """What is known about one layer of the model."""

    type: str | None
    """The qualified name of its class. torch does not record that inside a branch or a loop."""
    weights: dict[str, tuple[int, ...] | None]
    """The shape of each of its own weights, or None for a custom object."""
    constants: list[str]
    """Those of its weights that are plain attributes or literals in the model."""
    functions: list[str]
    """The names of the ops that it runs itself, and of the torch functions that called them."""
    settings: dict[str, list[Any]]
    """The values of each literal argument of those ops, such as `stride`, as flat lists."""
    training_op: str | None
    """An op in it, or in a layer below it, that was recorded in training mode."""
    eval_op: str | None
    """An op in it, or in a layer below it, that was recorded in eval mode."""
    fixed_dtype: str | None
    """For the root only: why the graph cannot be cast to another dtype, or None if it can."""


Records: TypeAlias = dict[str, Record]
"""The record of each layer by its qualified name, which is "" for the root."""

_aten = torch.ops.aten
# An op that reads the result of one of these on a weight counts as reading the weight.
_PREPARE_A_WEIGHT = (TO_COPY, _aten.permute.default, _aten.t.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FINFO_VALUES = {
    abs(getattr(torch.finfo(dtype), name)) for dtype in _FLOATS for name in ("max", "eps", "tiny")
}


def make_records(
    graph: Graph,
    names: Mapping[Node, str],
    *,
    layers: Iterable[str],
    weights: Mapping[str, object],
    constants: Collection[str],
) -> Records:
    """The records of a model.

    Args:
        names: The qualified name of the weight that each placeholder of the graph stands for.
        layers: The qualified names of layers that get a record even without a weight or an op.
        weights: The value of each weight by its qualified name.
        constants: The names of the weights that are neither parameters nor buffers in the model.
    """
    records: Records = {}
    for path in ("", *layers):
        _record_of(records, path)
    for name, value in weights.items():
        path, _, key = name.rpartition(".")
        record = _record_of(records, path)
        record["weights"][key] = tuple(value.shape) if isinstance(value, torch.Tensor) else None
        if name in constants and isinstance(value, torch.Tensor):
            record["constants"].append(key)
            if value.is_floating_point() or value.is_complex():
                records[""]["fixed_dtype"] = f"its constant {name} is {value.dtype}"
    _record_ops(records, graph, names)
    return records


def _record_of(records: Records, path: str) -> Record:
    """The record of a layer, which is added, with those of its parents, if it is missing."""
    if path not in records:
        if path:
            _record_of(records, path.rpartition(".")[0])
        records[path] = Record(
            type=None,
            weights={},
            constants=[],
            functions=[],
            settings={},
            training_op=None,
            eval_op=None,
            fixed_dtype=None,
        )
    return records[path]


def _record_ops(records: Records, graph: Graph, weights: Mapping[Node, str]) -> None:
    root = records[""]
    for node, stack, read in _calls(graph, weights, {}):
        arguments = arguments_of(node)
        root["fixed_dtype"] = root["fixed_dtype"] or _fixed_dtype(node)
        for path, kind in stack.values():
            _record_of(records, path)["type"] = kind
        innermost = next(reversed(stack.values()), ("",))[0]
        # An op in a branch or a decomposed block does not name its layer. It is taken to belong
        # to the layers whose weights it reads.
        is_known = stack_of(node) and not is_from_a_block(node)
        owners = set() if is_known else {name.rpartition(".")[0] for name in read}
        for path in owners or {innermost}:
            _record_call(_record_of(records, path), node, arguments)
            if (training := _is_training(node, arguments)) is not None:
                _record_mode(records, path, training, str(node.target))


def _calls(
    graph: Graph, weights: Mapping[Node, str], outer: Stack, shared: bool = False
) -> Iterator[tuple[Node, Stack, list[str]]]:
    """Each op, in bodies too, with its `nn_module_stack` and the names of the weights it reads.

    Args:
        outer: The stack of the node that calls this graph.
        shared: Whether several layers call this graph, so that its own stacks fit only the first.
    """
    weights = dict(weights)
    for node in graph.nodes:
        stack = stack_in_call(stack_of(node), outer) if shared else stack_of(node) or outer
        if bodies := bodies_of(node):
            is_shared = higher_order_name(node.target) == "invoke_subgraph"
            for body in bodies:
                feeds = {k: v for k, v in body.feeds.items() if isinstance(v, Node)}
                inner = {key: weights[value] for key, value in feeds.items() if value in weights}
                yield from _calls(body.module.graph, inner, stack, shared or is_shared)
        elif node.op == "call_function":
            read = [weights[each] for each in node.all_input_nodes if each in weights]
            if read and node.target in _PREPARE_A_WEIGHT:
                weights[node] = read[0]
            yield node, stack, read


def _record_call(record: Record, node: Node, arguments: Mapping[str, Any]) -> None:
    schema = schema_of(node.target)
    for name in (schema.name if schema else "", called_function(node)):
        if name and name not in record["functions"]:
            record["functions"].append(name)
    for name, value in arguments.items():
        items = flatten(value)
        if all(item is None or type(item) in (bool, int, float, str) for item in items):
            seen = record["settings"].setdefault(name, [])
            # No setting of a new layer can equal two different values, so two are enough.
            if items not in seen and len(seen) < 2:
                seen.append(items)


def _record_mode(records: Records, path: str, training: bool, op: str) -> None:
    """Note the op in the layer and in each of its parents, unless they have one already."""
    key: Literal["training_op", "eval_op"] = "training_op" if training else "eval_op"
    records[path][key] = records[path][key] or op
    if path:
        _record_mode(records, path.rpartition(".")[0], training, op)


def _is_training(node: Node, arguments: Mapping[str, Any]) -> bool | None:
    """Whether an op was recorded in training mode, or None if it is the same in both modes."""
    schema = schema_of(node.target)
    if schema is None or schema.namespace != "aten" or "backward" in schema.name:
        return None
    flags = (arguments[k] for k in ("train", "training", "use_input_stats") if k in arguments)
    flag = next(flags, None)
    if "batch_norm" in schema.name or schema.name == "instance_norm":
        # Without running statistics, a norm uses those of the batch in both modes.
        if arguments.get("running_mean") is None:
            return None
        return "_no_" not in schema.name if flag is None else bool(flag)
    if schema.name.startswith("rrelu"):
        return bool(flag)
    rates = ("p",) if "dropout" in schema.name else ("dropout_p", "dropout")
    if any(arguments.get(rate) for rate in rates):
        return flag is not False
    # A decomposed dropout has no flag or rate left, but draws numbers only in training mode.
    return True if schema.seeded and "dropout" in called_function(node) and flag is None else None


def _fixed_dtype(node: Node) -> str | None:
    """Why this op would not follow a cast of the model, or None if it would."""
    for value in flatten((node.args, node.kwargs)):
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return f"{node.target} has {value} built in"
        if type(value) is float and abs(value) in _FINFO_VALUES:
            return f"{node.target} has {value} built in, which comes from torch.finfo"
    return None
