"""What a graph shows of the layers that it was traced from, as plain data.

A checked module has the model's weights but none of its code. These records let it tell whether
`eval()`, a cast or a new layer would have made the model compute something else.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypedDict

import torch
from torch.fx import Graph, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.stacks import Stack, stack_in_call, stack_of
from exportkit._graph.walk import arguments_of, flatten
from exportkit._torch.operators import TO_COPY, higher_order_name, schema_of
from exportkit._torch.origins import called_function, is_from_a_block


class Record(TypedDict):
    """One layer of the model."""

    type: str | None
    """The qualified name of its class. torch does not record that inside a branch or a loop."""
    weights: dict[str, tuple[int, ...] | None]
    """The shape of each of its own weights, or None for a custom object."""
    constants: list[str]
    """Those of its weights that are plain attributes or literals in the model."""
    functions: list[str]
    """The ops that it runs itself, and the functions of torch from which they came."""
    settings: dict[str, list[Any]]
    """The literal arguments of those ops, by name."""
    training_op: str | None
    """An op in it, or in a layer below it, that was recorded in training mode."""
    eval_op: str | None
    """The same for eval mode."""
    fixed_dtype: str | None
    """For the root, what keeps the graph from running in another dtype."""


Records: TypeAlias = dict[str, Record]
"""By the layer's qualified name, which is "" for the root."""

_aten = torch.ops.aten
_PREPARE_A_WEIGHT = (TO_COPY, _aten.permute.default, _aten.t.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LIMITS = {
    abs(getattr(torch.finfo(dtype), name)) for dtype in _FLOATS for name in ("max", "eps", "tiny")
}


def record_of(records: Records, path: str) -> Record:
    """The record of a layer, which is added, with those of its parents, if it is missing."""
    if path not in records:
        if path:
            record_of(records, path.rpartition(".")[0])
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


def record_weight_(records: Records, name: str, value: object, is_constant: bool) -> None:
    path, _, key = name.rpartition(".")
    record = record_of(records, path)
    record["weights"][key] = tuple(value.shape) if isinstance(value, torch.Tensor) else None
    if is_constant and isinstance(value, torch.Tensor):
        record["constants"].append(key)
        if value.is_floating_point() or value.is_complex():
            records[""]["fixed_dtype"] = f"its constant {name} is {value.dtype}"


def record_graph_(records: Records, graph: Graph, weights: Mapping[Node, str]) -> None:
    """Add what the ops show. `weights` has the qualified name of each weight's placeholder."""
    root = record_of(records, "")
    for node, stack, read in _calls(graph, weights, {}):
        arguments = arguments_of(node)
        root["fixed_dtype"] = root["fixed_dtype"] or _fixed_dtype(node)
        for path, kind in stack.values():
            record_of(records, path)["type"] = kind
        innermost = next(reversed(stack.values()), ("",))[0]
        # In a branch or a decomposed block, only the weights that an op reads say whose it is.
        is_known = stack_of(node) and not is_from_a_block(node)
        owners = set() if is_known else {name.rpartition(".")[0] for name in read}
        for path in owners or {innermost}:
            _record_call(record_of(records, path), node, arguments)
            if (training := _mode(node, arguments)) is not None:
                _record_mode(records, path, training, str(node.target))


def _calls(
    graph: Graph, weights: Mapping[Node, str], outer: Stack, shared: bool = False
) -> Iterator[tuple[Node, Stack, list[str]]]:
    """Each op, in bodies too, with the module calls that it lies in and the weights it reads."""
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
            if items not in seen and len(seen) < 2:  # A second value already rules out a match.
                seen.append(items)


def _record_mode(records: Records, path: str, training: bool, op: str) -> None:
    while True:
        record = records[path]
        if training:
            record["training_op"] = record["training_op"] or op
        else:
            record["eval_op"] = record["eval_op"] or op
        if not path:
            return
        path = path.rpartition(".")[0]


def _mode(node: Node, arguments: Mapping[str, Any]) -> bool | None:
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
    return True if schema.seeded and "dropout" in called_function(node) and flag is None else None


def _fixed_dtype(node: Node) -> str | None:
    for value in flatten((node.args, node.kwargs)):
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return f"{node.target} has {value} built in"
        if type(value) is float and abs(value) in _LIMITS:
            return f"{node.target} has {value} built in, which comes from torch.finfo"
    return None
