"""Checking the fake kernel of a custom op against the real kernel, at each call.

Where the fake kernel is missing or wrong, the trace goes on with a *stand-in*: a fake result that
is built from the real one, and whose sizes the program checks when it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from exportkit._draft.kernels.compare import differences
from exportkit._draft.kernels.inference import Sizes, kernel_source, rules
from exportkit._draft.kernels.probes import probe
from exportkit._draft.kernels.samples import Sample, result_leaves, sample
from exportkit._draft.places import CodePlace
from exportkit._draft.result import Finding, Kind
from exportkit._draft.untraceable import SUMMARY_LENGTH
from exportkit._errors import UnsupportedError
from exportkit._text import error_summary
from exportkit._torch.tracing.custom_ops import OpCall, fake_kernel_decorator
from exportkit._torch.tracing.real_values import eager
from exportkit._torch.trees.pytree import pytree

_CHECK_IT = "# Inferred from real calls: check it against the op's code, and put it after the op."
_RETURN_TENSORS = (
    "# A fake kernel could only give one fixed float or bool, which the program would then use\n"
    "# for every input. Make the op return a tensor in its place."
)


@dataclass
class OpWatch:
    """The calls of one op in a trace. `faults` has the places where its fake kernel failed."""

    name: str
    parameters: str
    has_fake_kernel: bool
    samples: list[Sample] = field(default_factory=list)
    probed: set[Any] = field(default_factory=set)
    faults: list[tuple[CodePlace, list[str]]] = field(default_factory=list)

    def result(
        self, call: OpCall, fake_kernel: Callable[[], Any], here: Callable[[], CodePlace]
    ) -> Any:
        """The fake kernel's result if it agrees with the real one, and otherwise a stand-in."""
        with eager():
            seen = sample(call.by_name(call.real), call.result)
        if seen not in self.samples:
            self.samples.append(seen)
        try:
            result = fake_kernel()
        except Exception as error:
            faults = [f"The fake kernel raises {error_summary(error, SUMMARY_LENGTH)}"]
        else:
            if not (faults := differences(call, result)):
                return result
        self.faults.append((here(), faults))
        call.forget_new_sizes()
        if (form := (seen.input_form, *seen.numbers.values())) not in self.probed:
            self.probed.add(form)
            with eager():
                self.samples += probe(call)
        return self._stand_in(call, seen)

    def _stand_in(self, call: OpCall, seen: Sample) -> Any:
        alike = [s for s in self.samples if s.input_form == seen.input_form]
        if any(s.template != seen.template and s.numbers == seen.numbers for s in alike):
            raise UnsupportedError(
                f"The number of results of {self.name} changes with its inputs, so a draft cannot "
                "stand in for its fake kernel."
            )
        rule = next((rule for rule in rules(alike) if seen in rule.samples), None)
        if rule is None:
            raise UnsupportedError(f"The rank of a result of {self.name} changes with its inputs.")
        pairs = zip(result_leaves(call.result), rule.sizes, strict=True)
        leaves = [_stand_in_leaf(call, real, sizes) for real, sizes in pairs]
        return pytree.tree_unflatten(leaves, pytree.tree_structure(call.result))

    def finding(self) -> Finding:
        place, faults = self.faults[0]
        kind: Kind = "mismatched_fake_kernel" if self.has_fake_kernel else "missing_fake_kernel"
        if self.has_fake_kernel:
            sentences = [f"The fake kernel of {self.name} disagrees with the real one.", *faults]
        else:
            sentences = [f"{self.name} has no fake kernel to give the shapes of its results."]
        if others := list(dict.fromkeys(s.line for s, _ in self.faults if s.line != place.line)):
            places = (f"line {n}" if file == place.line[0] else f"{file}:{n}" for file, n in others)
            sentences.append(f"It is also called at {', '.join(places)}.")
        return place.finding(kind, " ".join(sentences), self._fix(), len(self.faults))

    def _fix(self) -> str:
        if any(isinstance(r, float | bool | complex) for s in self.samples for r in s.results):
            return _RETURN_TENSORS
        decorator = fake_kernel_decorator(self.name, replaces=self.has_fake_kernel)
        return f"{_CHECK_IT}\n{kernel_source(decorator, self.parameters, self.samples)}"


def _stand_in_leaf(call: OpCall, real: Any, formulas: Sizes) -> Any:
    """A result whose sizes are read when the program runs, and checked against the formulas."""
    if real is None:
        return None
    if isinstance(real, torch.Tensor) and real.layout == torch.strided:
        sizes = [call.new_size() for _ in formulas]
        leaf: Any = call.new_tensor(sizes, like=real)
    elif type(real) is int:
        leaf = call.new_int()
        sizes = [leaf]
    else:
        raise UnsupportedError(f"A draft cannot stand in for a result of {call.name}: {real!r}.")
    arguments = call.by_name(call.fake)
    for size, formula in zip(sizes, formulas, strict=True):
        if formula:
            # `eval` is safe: a formula is our own text, made of parameter names and integers.
            call.assert_equal(size, eval(formula, {"__builtins__": {}}, arguments))
    return leaf
