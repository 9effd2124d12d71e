"""The guard of a method of an ExecuTorch program.

A method takes every leaf of a call, constants included. It works on copies, and returns the new
values of the inputs that the model mutates before the model's own outputs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from exportkit._contract.check.matching import constant_value
from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.deployed.ports import (
    Port,
    PortComparison,
    graph_outputs,
    misfit,
    require_interface,
)
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ConstantLeaf, TensorLeaf
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError
from exportkit._runtime.guards.base import GuardedRuntime, needs_of_compiled_code, result_builder
from exportkit._runtime.guards.layouts import InputLayouts, write_back_
from exportkit._symbolic.expressions import Condition, apply, evaluate
from exportkit._symbolic.intervals import bounds
from exportkit._text import counted

_METHOD = "ExecuTorch method"
# ExecuTorch numbers the dtypes as torch's `ScalarType` does.
_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"]))
_DTYPES |= {7: "float64", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"}
_DTYPES |= {27: "uint16", 28: "uint32", 29: "uint64"}


class MethodGuard(GuardedRuntime):
    def __init__(
        self, runtime: Any, contract: InputContract, execute: Callable[[Any], Any], metadata: Any
    ) -> None:
        plan = plan_of(contract)
        require_interface(plan.spec, _METHOD)
        if differences := list(_differences(plan, metadata)):
            raise misfit(_METHOD, differences)
        _require_plain_leaves(plan)
        needs = [*needs_of_compiled_code(contract, "ExecuTorch"), *_planned_sizes(plan, metadata)]
        super().__init__(runtime, contract, [*needs, *_distinct_layouts(plan)])
        self._layouts = InputLayouts(self.enforced, _METHOD)
        paths = graph_outputs(plan.spec)
        places = {path: place for place, path in enumerate(paths, len(self._layouts.written))}
        self._build, self._execute = result_builder(plan.spec.outputs, places), execute
        self._lock = threading.Lock()  # A method has one block of memory for all its calls.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given, operands = self._layouts.arranged(args, kwargs)
        with self._lock:  # The runtime refuses a `Parameter`, so each tensor is detached.
            results = self._execute([x.detach() if torch.is_tensor(x) else x for x in operands])
        for slot, value in zip(self._layouts.written, results, strict=False):
            write_back_(given[slot], value)
        return self._build(results)


def _require_plain_leaves(plan: Plan) -> None:
    for path in plan.inputs:
        leaf = plan.leaves[path]
        is_number = isinstance(leaf, ConstantLeaf) and isinstance(
            constant_value(leaf), int | float | None
        )
        if not is_number and not isinstance(leaf, TensorLeaf):
            raise UnsupportedError(
                f"{path} is {describe(leaf)}, but ExecuTorch's Python runtime takes only tensors, "
                "fixed numbers and None; export a model that has it built in, or takes a tensor"
            )


def _distinct_layouts(plan: Plan) -> Iterator[Condition]:
    """The conditions under which a channels-last input is not contiguous as well.

    The Python runtime passes a tensor that is both as contiguous, and the method then refuses it.
    """
    sizes = {dim.name: max(dim.example or 0, dim.min or 0, 2) for dim in plan.spec.dims}
    for _, (path, leaf) in _tensors(list(plan.leaves.items())):
        shape, strides = (
            [evaluate(x or 0, sizes) for x in xs] for xs in (leaf.shape, leaf.strides)
        )
        example = torch.empty_strided(shape, strides, device="meta")
        if example.is_contiguous():
            continue
        if not example.is_contiguous(memory_format=torch.channels_last):
            raise UnsupportedError(
                f"the example of {path} was neither contiguous nor channels-last, and ExecuTorch "
                "takes no other tensor; export with a contiguous example"
            )
        for size in (leaf.shape[1], apply("*", *leaf.shape[2:])):
            if not isinstance(size, int):
                yield Condition(apply(">=", size, 2), reason=f"{path} is channels-last")


def _differences(plan: Plan, metadata: Any) -> Iterator[str]:
    outputs = graph_outputs(plan.spec)
    written = len(plan.spec.mutated_inputs or ())
    for noun, ours, theirs in (
        ("input", len(plan.inputs), metadata.num_inputs()),
        ("output", len(outputs) + written, metadata.num_outputs()),
    ):
        if ours != theirs:
            yield f"it has {counted(ours, noun)}, but the method has {theirs}"
            return
    for slot, (path, leaf) in _tensors([(path, plan.leaves[path]) for path in plan.inputs]):
        port = _port(metadata.input_tensor_meta, slot)
        if port is None or not _fits(plan, leaf, port):
            theirs = "no tensor" if port is None else f"at most {port}"
            yield f"{path} is {describe(leaf)}, but its input {slot} is {theirs}"
    comparison = PortComparison(plan)
    for place, (path, leaf) in _tensors(list(outputs.items())):
        if (port := _port(metadata.output_tensor_meta, place + written)) is None:
            yield f"{path} is {describe(leaf)}, but its output {place + written} is no tensor"
        else:
            yield from comparison.of_output(path, leaf, port)


def _tensors(leaves: Sequence[tuple[str, Any]]) -> Iterator[tuple[int, tuple[str, TensorLeaf]]]:
    return ((slot, each) for slot, each in enumerate(leaves) if isinstance(each[1], TensorLeaf))


def _port(read: Callable[[int], Any], index: int) -> Port | None:
    """An input or output with the largest sizes that it has room for, or None for no tensor."""
    try:
        info = read(index)
    except IndexError:
        return None
    return Port(str(index), _DTYPES.get(info.dtype(), "other"), tuple(info.sizes()))


def _fits(plan: Plan, leaf: TensorLeaf, port: Port) -> bool:
    largest: Any = port.shape
    return (leaf.dtype, len(leaf.shape)) == (port.dtype, len(largest)) and all(
        size == most if isinstance(size, int) else bounds(size, plan.ranges)[0] <= most
        for size, most in zip(leaf.shape, largest, strict=True)
    )


def _planned_sizes(plan: Plan, metadata: Any) -> Iterator[Condition]:
    """A dim that had no bound at export is planned for its size in the example."""
    for slot, (_, leaf) in _tensors([(path, plan.leaves[path]) for path in plan.inputs]):
        for size, most in zip(leaf.shape, metadata.input_tensor_meta(slot).sizes(), strict=True):
            if not isinstance(size, int):
                yield Condition(apply("<=", size, most), reason="the memory plan of ExecuTorch")
