"""Holding a contract to what an AOTInductor package says of its inputs and outputs.

A loaded package shows only their structure. The file also has the C++ source of its wrapper, with a
function `check_input_N` for each tensor, which runs only if an environment variable asks for it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from exportkit._contract.deployed.ports import Port, PortComparison, misfit, require_interface
from exportkit._contract.plan import Plan
from exportkit._contract.read.saved_program import saved_keys
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    SpecNode,
    TensorLeaf,
    is_graph_input,
    key_text,
)
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError
from exportkit._formats.type_names import DICT, LIST, MAPPINGS, TUPLE, plain_name
from exportkit._symbolic.expressions import symbols
from exportkit._text import clipped, counted

PACKAGE = "AOTInductor package"


def require_same_structure(plan: Plan, inputs: str, outputs: str, device: str) -> None:
    """Raises `GraphError` unless the contract has these structures, given as torch saves them."""
    spec = plan.spec
    require_interface(spec, PACKAGE)
    args, kwargs = json.loads(inputs)[1]["children_spec"]
    positional = [_outline(each.value) for each in spec.arguments if not each.keyword]
    keywords = {each.name: _outline(each.value) for each in spec.arguments if each.keyword}
    own = _container(TUPLE, (), positional), _container(DICT, keywords, keywords.values())
    pairs = {
        "positional arguments": (own[0], _saved_outline(args)),
        "keyword arguments": (own[1], _saved_outline(kwargs)),
        "outputs": (_outline(spec.outputs), _saved_outline(json.loads(outputs)[1])),
    }
    differences = [
        f"it has the {part} {clipped(ours, 300)}, but the package has {clipped(theirs, 300)}"
        for part, (ours, theirs) in pairs.items()
        if ours != theirs
    ]
    differences += _other_inputs(plan, device)
    if differences:
        raise misfit(PACKAGE, differences)


def require_same_source(plan: Plan, source: str) -> None:
    """Raises `GraphError` unless every call that the plan accepts fits the package's wrapper."""
    inputs, outputs = _assigned_text("in_spec_", source), _assigned_text("out_spec_", source)
    if not inputs or not outputs:
        raise UnsupportedError(
            "the package lacks the source of its wrapper, so the contract cannot be held to it; "
            "make it with torch._inductor.aoti_compile_and_package"
        )
    device = re.search(r'"expected: " << \w+_expected_device_type << "\d+\((\w+)\)', source)
    require_same_structure(plan, inputs, outputs, device[1] if device else "")
    paths = [path for path, leaf in plan.leaves.items() if isinstance(leaf, TensorLeaf)]
    checks = re.findall(r"^AOTI_NOINLINE static void check_input_\d+\(.*?^}", source, re.M | re.S)
    ports = [_port(index, check) for index, check in enumerate(checks)]
    comparison = PortComparison(plan)
    if len(paths) != len(ports):
        raise misfit(PACKAGE, [f"it has {counted(len(paths), 'tensor')}, the package {len(ports)}"])
    lines = [x for pair in zip(paths, ports, strict=True) for x in comparison.of_input(*pair)]
    lines = lines or list(_unread_dims(plan, paths, source))
    if lines:
        raise misfit(PACKAGE, lines)


def _assigned_text(variable: str, source: str) -> str:
    """torch writes a long text as several raw string literals, which the compiler joins."""
    literal = r'R"\(((?:(?!\)").)*)\)"'
    found = re.search(rf"\b{variable} =(?:\s*{literal})+", source)
    return "".join(re.findall(literal, found[0])) if found else ""


def _unread_dims(plan: Plan, paths: list[str], source: str) -> Iterator[str]:
    """The wrapper reads each of its dims from one axis, and takes all other sizes to follow."""
    inputs = re.findall(r"auto (\w+) = std::move\(inputs\[(\d+)\]\);", source)
    path_of = {name: paths[int(index)] for name, index in inputs if int(index) < len(paths)}
    axes = re.findall(r"int64_t \w+ = (\w+)_size\[(\d+)\];", source)
    read = {(path_of.get(name), int(axis)) for name, axis in axes}
    for dim, sites in plan.sites_of.items():
        low, high = plan.ranges[dim]
        is_tied = any(dim in symbols(each.expr) for each in plan.spec.conditions)
        if low < high and not is_tied and all((x.path, x.axis) not in read for x in sites):
            yield f"{sites[0]} has a size of its own, but the package takes it from another axis"


def _port(index: int, check: str) -> Port:
    def found(pattern: str) -> Iterator[tuple[int, int]]:
        return ((int(x["axis"]), int(x["number"])) for x in re.finditer(pattern, check))

    size, number = r"\w+_size\[(?P<axis>\d\d?)\]", r"(?P<number>\d+)"
    fixed = dict(found(rf"if \({number} != {size}\)"))
    # Its bounds are not compared, as Inductor narrows them whenever it picks a kernel by a size.
    dynamic = dict(found(rf"if \({size} [<>] {number}\)"))
    dtype = re.search(r"_expected_dtype = aoti_torch_dtype_(\w+)\(", check)
    strides = tuple(found(rf"if \({number} != \w+_stride\[(?P<axis>\d\d?)\]\)"))
    # A dynamic size has no test if it has no upper bound and `check_lowerbound` was turned off.
    shape = map(fixed.get, range(max([*fixed, *dynamic, *dict(strides)], default=-1) + 1))
    return Port(str(index), dtype[1] if dtype else "other", tuple(shape), strides)


def _other_inputs(plan: Plan, device: str) -> Iterator[str]:
    devices = {
        x.device.partition(":")[0] for x in plan.leaves.values() if isinstance(x, TensorLeaf)
    }
    if device and devices and device not in devices:
        yield f"it takes tensors on {min(devices)}, but the package on {device}"
    for path, leaf in plan.leaves.items():
        if not isinstance(leaf, TensorLeaf | ConstantLeaf):
            yield f"{path} is {describe(leaf)}, but a package takes only tensors and constants"


def _outline(node: SpecNode | None) -> str:
    if not isinstance(node, ContainerNode):
        return "_"
    children = (x for x in node.children if isinstance(x, ContainerNode) or is_graph_input(x))
    return _container(node.type, node.keys, map(_outline, children))


def _saved_outline(tree: Any) -> str:
    if tree["type"] is None:
        return "_"
    name = plain_name(tree["type"])
    keys = saved_keys(tree["context"]) if name in MAPPINGS else ()
    return _container(name, keys, map(_saved_outline, tree["children_spec"]))


def _container(name: str, keys: Iterable[Any], children: Iterable[str]) -> str:
    """Such as `(_, {'mask': _})`. A class may have been renamed, so its name is left out."""
    if name in MAPPINGS:
        children = (f"{key_text(key)}: {child}" for key, child in zip(keys, children, strict=True))
    brackets = "{}" if name in MAPPINGS else {TUPLE: "()", LIST: "[]"}.get(name, "<>")
    return f"{brackets[0]}{', '.join(children)}{brackets[1]}"
