"""The guard of an AOTInductor package. It calls the package's loader, past torch's own wrapper."""

from __future__ import annotations

from typing import Any

from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.deployed.package import PACKAGE, require_same_structure
from exportkit._contract.deployed.ports import graph_outputs
from exportkit._runtime.guards.base import GuardedRuntime, needs_of_compiled_code, result_builder
from exportkit._runtime.guards.layouts import InputLayouts, write_back_


class PackageGuard(GuardedRuntime):
    def __init__(self, runtime: Any, contract: InputContract) -> None:
        plan, loader = plan_of(contract), runtime.loader
        inputs, outputs = loader.get_call_spec()
        require_same_structure(plan, inputs, outputs, loader.get_metadata()["AOTI_DEVICE_KEY"])
        super().__init__(runtime, contract, needs_of_compiled_code(contract, "AOTInductor"))
        self._layouts = layouts = InputLayouts(self.enforced, PACKAGE)
        places = {path: place for place, path in enumerate(graph_outputs(plan.spec))}
        self._build, self._run = result_builder(plan.spec.outputs, places), loader.boxed_run
        self._has_constants = len(layouts.tensors) < len(plan.inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layouts = self._layouts
        if not layouts.written and (inputs := layouts.accept(args, kwargs)) is not None:
            tensors = [inputs[i] for i in layouts.tensors] if self._has_constants else [*inputs]
            return self._build(self._run(tensors))
        given, operands = layouts.arranged(args, kwargs)
        results = self._run([operands[slot] for slot in layouts.tensors])
        for slot in layouts.written:
            write_back_(given[slot], operands[slot])
        return self._build(results)
