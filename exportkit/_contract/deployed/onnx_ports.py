"""Finding the path that each input and output of an ONNX model stands for.

torch names an input after its path unless it is given `input_names`, and keeps their order.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from exportkit._contract.deployed.ports import (
    Port,
    PortComparison,
    PortNames,
    graph_outputs,
    misfit,
    require_interface,
)
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    ConstantLeaf,
    Leaf,
    NumberLeaf,
    Spec,
    TensorLeaf,
    in_call_order,
    input_paths,
)
from exportkit._errors import UnsupportedError
from exportkit._text import counted, listed

_MODEL = "ONNX model"


def match_onnx(
    plan: Plan, inputs: Sequence[Port], outputs: Sequence[Port]
) -> tuple[dict[str, str], list[str]]:
    """The path for each input of an ONNX model by its name, and the path of each of its outputs.

    Raises:
        GraphError: The contract does not fit the model.
    """
    spec, comparison = plan.spec, PortComparison(plan)
    require_interface(spec, _MODEL)
    if written := [*(spec.mutated_inputs or ()), *spec.mutated_state]:
        raise UnsupportedError(
            f"the model writes to {listed(written)}, which an ONNX model cannot do; have it take "
            "the old values as inputs and return the new ones, and export it again"
        )
    varying = {
        x: leaf for x, leaf in plan.leaves.items() if isinstance(leaf, TensorLeaf | NumberLeaf)
    }
    paths = _paths_of(plan, inputs, varying, comparison)
    differences = [line for port in inputs for line in comparison.of_input(paths[port.name], port)]
    results = {x: y for x, y in graph_outputs(spec).items() if not isinstance(y, ConstantLeaf)}
    if len(results) != len(outputs):
        differences.append(
            f"it has {counted(len(results), 'output')}, and the model {len(outputs)}"
        )
    else:
        for (path, leaf), port in zip(results.items(), outputs, strict=True):
            differences += comparison.of_output(path, leaf, port)
    if differences:
        raise misfit(_MODEL, differences)
    return paths, list(results)


def onnx_names(plan: Plan, inputs: Sequence[Port], outputs: Sequence[Port]) -> PortNames:
    paths, results = match_onnx(plan, inputs, outputs)
    return PortNames(
        {path: name for name, path in paths.items()},
        {path: port.name for path, port in zip(results, outputs, strict=True)},
    )


def _paths_of(
    plan: Plan, ports: Sequence[Port], leaves: Mapping[str, Leaf], comparison: PortComparison
) -> dict[str, str]:
    """Names count only if they agree with the order, since a user's may look like torch's."""
    named = _by_name(ports, leaves)
    paths = _completed(named, ports, leaves, comparison)
    if not _keeps_order(plan.spec, [paths[port.name] for port in ports]):
        if len(named) == len(ports):
            names = listed(port.name for port in ports)
            raise misfit(_MODEL, [f"its inputs {names} are in another order than the contract's"])
        named, paths = {}, _completed({}, ports, leaves, comparison)
    _require_known_order(
        plan.spec, {x: leaves[x] for x in paths.values() if x not in named.values()}
    )
    return paths


def _by_name(ports: Sequence[Port], leaves: Mapping[str, Leaf]) -> dict[str, str]:
    by_key: dict[str, list[str]] = {}
    for path in leaves:
        by_key.setdefault(_key(path), []).append(path)
    paths: dict[str, str] = {}
    for port in ports:
        # An input that is also an output has `_orig` after its name.
        named = by_key.get(_key(port.name)) or by_key.get(_key(port.name.removesuffix("_orig")), [])
        if len(named) == 1 and named[0] not in paths.values():
            paths[port.name] = named[0]
    return paths


def _completed(
    named: dict[str, str],
    ports: Sequence[Port],
    leaves: Mapping[str, Leaf],
    comparison: PortComparison,
) -> dict[str, str]:
    """The other ports go by order. An input that the graph does not read may have been removed."""
    unnamed = [port for port in ports if port.name not in named]
    free = [path for path in leaves if path not in named.values()]
    if unnamed and len(unnamed) != len(free):
        first = _first_fits(unnamed, free, leaves, comparison)
        last = _first_fits(unnamed[::-1], free[::-1], leaves, comparison)[::-1]
        if len(first) < len(unnamed) or first != last:
            shown = listed(f"{port.name} ({port})" for port in unnamed)
            rest = f"one of {listed(free)}" if free else "any input of the contract"
            raise misfit(_MODEL, [f"neither name nor type tells which of {shown} is {rest}"])
        free = first
    return named | {port.name: path for port, path in zip(unnamed, free, strict=False)}


def _keeps_order(spec: Spec, paths: list[str]) -> bool:
    """Whether the positional inputs are in their order, and so are those inside each keyword."""
    positional = tuple(each for each in spec.arguments if not each.keyword)
    for group in (positional, *((each,) for each in spec.arguments if each.keyword)):
        own = input_paths(group)
        if [path for path in paths if path in own] != [path for path in own if path in paths]:
            return False
    return True


def _require_known_order(spec: Spec, unnamed: Mapping[str, Leaf]) -> None:
    """torch's new exporter has keywords in the order of the call, and its old one as declared."""
    as_called, as_declared = (
        [path for path in input_paths(arguments) if path in unnamed]
        for arguments in (spec.arguments, in_call_order(spec))
    )
    if as_called != as_declared:
        raise misfit(
            _MODEL,
            [
                f"{listed(as_called)} were exported in another order than the model declares them, "
                "and its inputs have other names; give torch.onnx.export those names, or that order"
            ],
        )


def _first_fits(
    ports: Sequence[Port], paths: list[str], leaves: Mapping[str, Leaf], comparison: PortComparison
) -> list[str]:
    """For each port, the first path after that of the last one whose leaf fits it."""
    rest = iter(paths)
    found = (next((x for x in rest if comparison.fits(leaves[x], port)), None) for port in ports)
    return list(filter(None, found))


def _key(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))
