"""Flattening and unflattening 8 fields, with our registration and with torch's for a dataclass."""

import collections
import dataclasses
import functools

import attrs
import pydantic
import torch
from torch.utils import _pytree as pytree

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict

TARGET = 2
X = torch.ones(1)
CASES = {
    "8 tensors": ([X] * 8, {}),
    "8 tensors, frozen": ([X] * 8, {"frozen": True}),
    "8 tensors, slots": ([X] * 8, {"slots": True}),
    "6 tensors and 2 None": ([X] * 6 + [None] * 2, {}),
}


NAMES = [f"field_{index}" for index in range(8)]


def _init(self, **values):
    for name, value in values.items():
        setattr(self, name, value)


KINDS = {
    "attrs": attrs.make_class("Attrs", NAMES, slots=True),
    "slots": type("Slots", (), {"__slots__": NAMES, "__init__": _init}),
    "plain": type("Plain", (), {"__init__": _init}),
    "named tuple": collections.namedtuple("Named", NAMES),
    "dict": type("Items", (dict,), {}),
    "pydantic": pydantic.create_model("Model", **dict.fromkeys(NAMES, (object, ...))),
}


def instance(register, name, values, options):
    cls = dataclasses.make_dataclass(name, NAMES, **options)
    register(cls)
    return cls(*values)


def node_round_trip(value):
    """The two functions that a registration supplies."""
    node = pytree.SUPPORTED_NODES[type(value)]
    flatten, unflatten = node.flatten_fn, node.unflatten_fn
    return lambda: unflatten(*flatten(value))


def tree_round_trip(value):
    """The same through torch's pytree, whose own work for each leaf is the same for both."""
    return lambda: pytree.tree_unflatten(*pytree.tree_flatten(value))


def compare(round_trip, theirs, ours):
    calls = {"torch": round_trip(theirs), "exportkit": round_trip(ours)}
    assert calls["torch"]() == theirs and calls["exportkit"]() == ours
    seconds = interleaved(calls)
    return [*map(duration, seconds.values())], seconds["torch"] / seconds["exportkit"]


def main():
    nodes, trees = [], []
    for index, (case, (values, options)) in enumerate(CASES.items()):
        make = functools.partial(instance, values=values, options=options)
        theirs = make(torch.export.register_dataclass, f"Theirs{index}")
        ours = make(ek.register_dataclass, f"Ours{index}")
        times, ratio = compare(node_round_trip, theirs, ours)
        nodes.append([case, *times, f"{ratio:.1f}x", verdict(ratio >= TARGET)])
        times, ratio = compare(tree_round_trip, theirs, ours)
        trees.append([case, *times, f"{ratio:.2f}x"])
    header = ["fields", "torch", "exportkit", "speed-up"]
    table("Dataclass: the registered flatten and unflatten", [*header, f"{TARGET}x"], nodes)
    table("Dataclass: tree_flatten and tree_unflatten", header, trees)
    theirs = node_round_trip(instance(torch.export.register_dataclass, "Peer", [X] * 8, {}))
    rows = []
    for kind, cls in KINDS.items():
        ours = node_round_trip(ek.register_class(cls)(**dict.fromkeys(NAMES, X)))
        first, second = interleaved({"torch": theirs, "exportkit": ours}).values()
        rows.append([kind, duration(first), duration(second), f"{first / second:.1f}x"])
    table("Other classes, beside torch's dataclass", ["class", *header[1:]], rows)
