"""Giving compiled code its tensors with exactly the strides of the examples.

Such code has the strides built in, and reads a tensor with other strides as if it had those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from exportkit._contract.check.compiled.api import quick_check
from exportkit._contract.check.tensors import TENSORS, has_strides
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.spec import TensorLeaf
from exportkit._contract.steps import HasStrides
from exportkit._errors import UnsupportedError, Violation
from exportkit._runtime.refusals import refuse, shares_memory
from exportkit._symbolic.expressions import evaluate
from exportkit._tensors.overlap import is_plain_memory, overlapping, overlaps_itself
from exportkit._tensors.strides import may_overlap_itself

ALIGNMENT = 16
"""Inductor's kernels may assume that the address of an input is a multiple of this many bytes."""

_USUAL_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None)})
"""An input of any other class takes the slow path, as a subclass may have no memory to read."""


class InputLayouts:
    """Checks a call, and lays its tensors out as a runtime needs them.

    Attributes:
        tensors: The positions of the tensors among the graph's inputs.
        written: The positions of the ones that the model may write.
    """

    def __init__(self, contract: InputContract, runtime: str) -> None:
        self._checker, plan = checker_of(contract), plan_of(contract)
        self._paths, self._runtime = plan.inputs, runtime
        leaves = enumerate(map(plan.leaves.__getitem__, plan.inputs))
        self._leaves = {slot: leaf for slot, leaf in leaves if isinstance(leaf, TensorLeaf)}
        for slot, leaf in self._leaves.items():
            if (
                leaf.layout != "strided"
                or None in leaf.strides
                or len(leaf.strides) < len(leaf.shape)
            ):
                raise UnsupportedError(
                    f"the contract does not know the strides that the {runtime} needs for "
                    f"{self._paths[slot]}; export with a contiguous example"
                )
        exact = [HasStrides(self._paths[i], x.strides, ALIGNMENT) for i, x in self._leaves.items()]
        self._accept = quick_check(plan, TENSORS, exact).accept
        self.tensors = list(self._leaves)
        mutated = plan.spec.mutated_inputs or ()
        self.written = [slot for slot in self.tensors if self._paths[slot] in mutated]
        self._same = [set(alias.paths) for alias in plan.spec.aliases]

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """The quick check. It gives the graph's inputs if the runtime can take them as they are."""
        inputs = self._accept(args, kwargs)
        return inputs if inputs is None or _USUAL_CLASSES.issuperset(map(type, inputs)) else None

    def arranged(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """The graph's inputs as the caller gave them, and as the runtime needs them."""
        given = operands = self.accept(args, kwargs)
        if given is None or operands is None:
            given, sizes = self._checker.flatten(args, kwargs), self._checker.sizes(args, kwargs)
            operands = tuple(
                self._laid_out(slot, value, sizes) if slot in self._leaves else value
                for slot, value in enumerate(given)
            )
        if self.written:
            self._refuse_overlap(given)
        return given, operands

    def _laid_out(self, slot: int, tensor: torch.Tensor, sizes: Mapping[str, int]) -> torch.Tensor:
        if not is_plain_memory(tensor):
            kind = type(tensor).__name__
            message = (
                f"is a {kind} whose elements the {self._runtime} cannot read; pass a plain tensor"
            )
            refuse(Violation("type", self._paths[slot], None, "Tensor", kind, message))
        tensor = tensor.detach().as_subclass(torch.Tensor)
        strides = [evaluate(stride or 0, sizes) for stride in self._leaves[slot].strides]
        address = tensor.data_ptr()  # It is 0 for the zeros that autograd makes without memory.
        is_plain = address and not (address % ALIGNMENT or tensor.is_neg() or tensor.is_conj())
        if is_plain and has_strides(tensor, strides):
            # The stride of an axis of size 1 tells some ops which layout their result should have.
            return tensor.as_strided(tensor.shape, strides)
        if may_overlap_itself(zip(strides, tensor.shape, strict=True)):
            message = (
                f"has the strides {tensor.stride()}, but the example repeated its elements with "
                f"the strides {tuple(strides)}; export again with a contiguous example"
            )
            refuse(
                Violation("layout", self._paths[slot], None, (*strides,), tensor.stride(), message)
            )
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor)

    def _refuse_overlap(self, given: Sequence[Any]) -> None:
        """In the model, a write shows in each tensor that shares the memory. Here it would not."""
        for slot in filter(lambda slot: overlaps_itself(given[slot]), self.written):
            strides = given[slot].stride()
            message = f"has the strides {strides}, so elements that the model writes share memory"
            refuse(Violation("layout", self._paths[slot], None, None, strides, message))
        for slots in overlapping({slot: given[slot] for slot in self.tensors}, self.written):
            written, other = (self._paths[slot] for slot in slots)
            if not any({written, other} <= paths for paths in self._same):
                refuse(shares_memory(other, written))


def write_back_(target: torch.Tensor, value: torch.Tensor) -> None:
    """Give an input its new value, unless the runtime has written to the input's own memory."""
    if value.data_ptr() != target.data_ptr():
        target.detach().copy_(value)
