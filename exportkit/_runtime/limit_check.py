"""Refusing the calls that would crash on an index, and no others.

A limit on the inputs is *safe* if a call that meets it cannot crash, and *certain* if a call that
breaks it must. A call that meets the safe limits runs at once, and only the unproven ops test their
indices. A call that breaks a certain limit is refused at once. Any other call runs with a test
before every indexing op, and if one fails, what the graph has written so far is undone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from exportkit._contract.check.explain import Explanation
from exportkit._contract.check.generate import Accept
from exportkit._contract.check.spelling import Call
from exportkit._contract.check.tensors import TENSORS
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.limits.analysis import Analysis
from exportkit._contract.read.program_graph import elements_of
from exportkit._contract.spec import Spec
from exportkit._contract.text import report
from exportkit._errors import InputError, InputIndexError
from exportkit._runtime.call_check import CallCheck, both
from exportkit._runtime.conversion import Devices, Dtypes, converted_spec
from exportkit._runtime.index_checks import BadIndex, with_index_checks
from exportkit._runtime.runner import Runner
from exportkit._torch.modes import has_values
from exportkit._torch.storage import storage_key

_SIZE_CODES = {"size", "rank", "range", "guard"}
"""The limits rest on the recorded sizes. If one of these is ignored, each op tests itself."""


def limits_as_data(
    program: ExportedProgram, analysis: Analysis, given: InputContract | None
) -> dict[str, Any] | None:
    """What a `LimitCheck` is made from and pickled as, or None if calls need no such check."""
    spec = analysis.spec()
    ignore = frozenset() if given is None else plan_of(given).spec.ignore
    if "element" in ignore or spec == replace(analysis.recorded, unproven=()):
        return None
    weights = {**program.constants, **program.state_dict}
    safe, certain = spec, analysis.certain_spec()
    if ignore & _SIZE_CODES:
        safe = certain = analysis.recorded
    return {
        "safe": replace(safe, values=True, ignore=ignore),
        "certain": replace(certain, ignore=ignore),
        "is_given": given is not None,
        "shapes": {name: tuple(x.shape) for name, x in weights.items() if torch.is_tensor(x)},
        "elements": analysis.stored,
    }


def converted_limits(data: Mapping[str, Any], devices: Devices, dtypes: Dtypes) -> dict[str, Any]:
    """The data for a module that was moved to these devices and cast to these dtypes."""
    specs = {key: converted_spec(data[key], devices, dtypes) for key in ("safe", "certain")}
    return {**data, **specs}


class LimitCheck:
    """Runs the calls that `check` lets through, unless an index would be out of range.

    Attributes:
        accept: The quick check of the contract and the safe limits. It gives the graph's inputs.
    """

    def __init__(self, data: Mapping[str, Any], check: CallCheck, runner: Runner) -> None:
        self.data, self._check, self._runner = data, check, runner
        given = plan_of(check.contract).spec
        names = plan_of(check.own or check.contract).spec.positional_names
        self._safe, self._certain = (
            InputContract(replace(data[key], positional_names=names)) for key in ("safe", "certain")
        )
        self.accept: Accept = checker_of(self._safe).accept
        if data["is_given"] and replace(given, values=True) != plan_of(self._safe).spec:
            self.accept = both(check.accept, self.accept)
        self._graph = with_index_checks(runner.module, proven_too=bool(given.ignore & _SIZE_CODES))

    @property
    def shown(self) -> Spec:
        """The spec that the user passed in, or else that of `InputContract.from_program`."""
        spec: Spec = self.data["safe"]
        return (
            plan_of(self._check.contract).spec
            if self.data["is_given"]
            else replace(spec, values=False)
        )

    def run_safe(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Any:
        try:
            return self._runner.run([*weights, *inputs], self._graph)
        except BadIndex as bad:
            raise InputIndexError(report([bad.violation], {}), [bad.violation]) from None

    def run(self, weights: Sequence[Any], inputs: Sequence[Any], call: Call) -> Any:
        """Run a call that `accept` has not taken, and for which `check` has given the inputs."""
        if checker_of(self._safe).accepts_any_spelling(*call):
            return self.run_safe(weights, inputs)
        is_empty = any(isinstance(each, torch.Tensor) and not each.numel() for each in inputs)
        given = [*weights, *inputs]
        written = [given[slot] for slot in self._runner.written_in_place]
        # A write to one input may bring another that shares its memory into range.
        users = Counter(map(storage_key, given)) if written else {}
        is_shared = any(users[storage_key(tensor)] > 1 for tensor in written)
        if not is_empty and not is_shared and self._are_as_analysed(weights):
            checker_of(self._certain).flatten(*call)
        saved = [(x, x.detach().clone()) for x in written if torch.is_tensor(x) and has_values(x)]
        try:
            return self._runner.run(given, self._careful_graph)
        except BadIndex as bad:
            for tensor, old in saved:
                if not torch.equal(tensor, old):
                    tensor.detach().copy_(old)
            raise self._error_for(bad, call) from None

    def completed(self, refusal: InputError, call: Call) -> InputError:
        """The refusal by `check`, with the certain limits that the call breaks too."""
        fuller = self._explain(self._certain, call)
        old, new = ({(v.path, v.message) for v in each.violations} for each in (refusal, fuller))
        return fuller.error() if old < new or (new and not self.data["is_given"]) else refusal

    @cached_property
    def _careful_graph(self) -> fx.GraphModule:
        return with_index_checks(self._runner.module, proven_too=True)

    def _are_as_analysed(self, weights: Sequence[Any]) -> bool:
        """Whether the weights are as they were when the limits were worked out.

        A table may have been replaced by a larger one, or a buffer of indices loaded anew.
        """
        shapes, elements = self.data["shapes"], self.data["elements"]
        return all(
            weight.shape == shapes.get(name)
            and (name not in elements or elements_of(weight) == elements[name])
            for name, weight in zip(self._runner.state_names, weights, strict=True)
            if isinstance(weight, torch.Tensor)
        )

    def _error_for(self, bad: BadIndex, call: Call) -> InputError:
        """The error names an element of an input if a limit points to one, and else the index."""
        explanation = self._explain(self._safe, call)
        found = [v for v in explanation.violations if v.code == "element" and v.path in bad.limited]
        found = found or [bad.violation]
        return InputIndexError(report(found, explanation.headings), found)

    @staticmethod
    def _explain(contract: InputContract, call: Call) -> Explanation:
        return Explanation(plan_of(contract), TENSORS, *call, any_spelling=True)
