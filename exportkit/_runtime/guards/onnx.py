"""The guard of an ONNX Runtime session. For NumPy arrays, it imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from exportkit._contract.check.arrays import ARRAYS, numpy_dtype
from exportkit._contract.check.checker import Checker
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.deployed.onnx_file import ONNX_DTYPES
from exportkit._contract.deployed.onnx_ports import match_onnx
from exportkit._contract.deployed.ports import Port
from exportkit._contract.spec import TensorLeaf, output_leaves
from exportkit._errors import InputError
from exportkit._runtime.guards.base import (
    Builder,
    GuardedRuntime,
    needs_of_compiled_code,
    result_builder,
)

_DTYPES = {f"tensor({theirs})": ours for theirs, ours in ONNX_DTYPES.values()}


class SessionGuard(GuardedRuntime):
    def __init__(self, session: Any, contract: InputContract) -> None:
        plan = plan_of(contract)
        inputs = list(map(_port, session.get_inputs()))
        # An output has the shape `[]` if it is a scalar, and also if its rank is not known.
        outputs = [replace(x, shape=x.shape or None) for x in map(_port, session.get_outputs())]
        paths, results = match_onnx(plan, inputs, outputs)
        super().__init__(
            session, contract, needs_of_compiled_code(contract, "a guarded ONNX model")
        )
        for port in (*inputs, *outputs):
            numpy_dtype(port.dtype)  # The session's Python API passes everything through NumPy.
        slots = {path: slot for slot, path in enumerate(plan.inputs)}
        self._tensors: list[tuple[str, int]] = []
        self._numbers: list[tuple[Port, int]] = []
        for port in inputs:
            if isinstance(plan.leaves[path := paths[port.name]], TensorLeaf):
                self._tensors.append((port.name, slots[path]))
            else:
                self._numbers.append((port, slots[path]))
        self._names = [port.name for port in outputs]
        self._places = {path: place for place, path in enumerate(results)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Tensors come first, so that a model that takes only numbers returns tensors.
        if (
            "torch" in sys.modules
            and (inputs := self._for_tensors.accept(args, kwargs)) is not None
        ):
            return self._run_tensors(inputs)
        if (inputs := self._for_arrays.accept(args, kwargs)) is not None:
            return self._run_arrays(inputs)
        flat, has_tensors = self._flatten(args, kwargs)
        return self._run_tensors(flat) if has_tensors else self._run_arrays(flat)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], bool]:
        """Any spelling. A bad call is explained for the kind of array that it has most of."""
        errors = []
        for has_tensors in (True, False) if "torch" in sys.modules else (False,):
            checker = self._for_tensors if has_tensors else self._for_arrays
            try:
                return checker.flatten(args, kwargs), has_tensors
            except InputError as error:
                errors.append(error)
        raise min(errors, key=lambda error: sum(x.code == "type" for x in error.violations))

    def _run_tensors(self, inputs: Sequence[Any]) -> Any:
        feed = {name: inputs[slot].numpy(force=True) for name, slot in self._tensors}
        return self._build_tensors(self._run(feed, inputs))

    def _run_arrays(self, inputs: Sequence[Any]) -> Any:
        feed = {name: inputs[slot] for name, slot in self._tensors}
        return self._build_arrays(self._run(feed, inputs))

    def _run(self, feed: dict[str, Any], inputs: Sequence[Any]) -> Any:
        """The session itself copies an array that is not contiguous."""
        for port, slot in self._numbers:
            feed[port.name] = np.array(inputs[slot], port.dtype, ndmin=len(port.shape or ()))
        return self._runtime.run(self._names, feed)

    @cached_property
    def _for_tensors(self) -> Checker:
        return checker_of(self.enforced)

    @cached_property
    def _for_arrays(self) -> Checker:
        return Checker(plan_of(self.enforced), ARRAYS)

    @cached_property
    def _build_arrays(self) -> Builder:
        return result_builder(plan_of(self.contract).spec.outputs, self._places)

    @cached_property
    def _build_tensors(self) -> Builder:
        import torch

        spec = plan_of(self.contract).spec
        leaves = output_leaves(spec)
        devices = [getattr(leaves[path], "device", "cpu") for path in self._places]
        if set(devices) <= {"cpu"}:
            return result_builder(spec.outputs, self._places, torch.from_numpy)
        build = self._build_arrays
        return lambda arrays: build(
            [torch.from_numpy(x).to(device) for x, device in zip(arrays, devices, strict=True)]
        )


def _port(info: Any) -> Port:
    return Port(info.name, _DTYPES.get(info.type, info.type), tuple(info.shape))
