"""Putting our helpers in the place of torch's, and describing a program so as to compare two."""

import contextlib
import sys

import pytest
from torch._export import utils

from exportkit import compat
from exportkit._graph.bodies import bodies_of

both = pytest.mark.parametrize("helpers", [utils, compat], ids=["torch", "exportkit"])


@contextlib.contextmanager
def swapped():
    """Every module that has one of torch's helpers has ours. Yields the names that get called."""
    theirs = {name: getattr(utils, name) for name in compat.__all__ if hasattr(utils, name)}
    called = set()

    def recorded(name):
        def call(*args, **kwargs):
            called.add(name)
            return ours(*args, **kwargs)

        ours = getattr(compat, name)
        return call if callable(ours) else ours

    ours = {name: recorded(name) for name in theirs}
    _rebind(theirs, ours)
    try:
        yield called
    finally:
        _rebind(ours, theirs)


def _rebind(old, new):
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("exportkit"):
            namespace = getattr(module, "__dict__", {})
            for name in old.keys() & namespace.keys():
                if namespace[name] is old[name]:
                    namespace[name] = new[name]


def outline(program):
    """What a client of a program can rely on, as plain data."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return {
        "signature": str(program.graph_signature),
        "calls": (program.call_spec.in_spec, program.call_spec.out_spec),
        "ranges": str(program.range_constraints),
        "guards": program._guards_code,
        "state": (list(program.state_dict), list(program.constants)),
        "values": [str(node.meta["val"]) for node in placeholders],
        "metadata": [(sorted(node.meta), node.meta.get("custom")) for node in placeholders],
        "operations": _operations(program.graph_module),
    }


def _operations(module):
    """The ops of a graph in order, each with those of its bodies."""
    return [
        (str(node.target), [_operations(body.module) for body in bodies_of(node)])
        for node in module.graph.nodes
        if node.op == "call_function"
    ]


def outcome(function, *args, **kwargs):
    """A call's result, or the type of its error."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)
