"""What `verify` returns."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from exportkit._contract.contract import InputContract, plan_of
from exportkit._stored import stored
from exportkit._text import MAX_SHOWN, counted, listed


@stored
@dataclass(frozen=True)
class Mismatch:
    """Sizes that the contract accepted, at which the program raises or differs from the model.

    Attributes:
        sizes: The value of each dim, as `InputContract.sample` takes them.
        path: The output that differs most, such as `output['logits']`, or an input, a field or a
            buffer that the two leave in different states. None if a call raised.
        error: The largest absolute error there. It is infinite where one side alone has a NaN
            or an infinity, and None if a call raised or the shapes, dtypes or types differ.
        message: What went wrong, in words.
        condition: The condition that `VerifyResult.contract` has gained to refuse these sizes.
    """

    sizes: Mapping[str, int]
    path: str | None
    error: float | None
    message: str
    condition: str

    def __str__(self) -> str:
        return f"{_shown(self.sizes)}: {self.message}"


@stored
@dataclass(frozen=True)
class VerifyResult:
    """What `verify` tried and what it found. It is true if `ok` is.

    Attributes:
        mismatches: One for each set of sizes that failed, smallest first.
        contract: The contract, narrowed to refuse the sizes that failed and accept those that
            agreed. Of other sizes nothing is known, whether it accepts them or not.
        tried: The sizes of every run, in order.
        cut_short: For each dim whose search a budget ended, alone or together with other dims,
            that budget: `"max_seconds"` or `"max_bytes"`. A limit found for such a dim may lie
            below the true one, and there may be a limit that was not found.
        random_outputs: The outputs for which one seed gives the program other random numbers than
            the model. They agree when both are handed the same numbers.
    """

    mismatches: tuple[Mismatch, ...]
    contract: InputContract
    tried: tuple[Mapping[str, int], ...]
    cut_short: Mapping[str, str]
    random_outputs: tuple[str, ...]
    _at_max_size: tuple[str, ...] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        """Whether the program agreed with the model at every size that was tried."""
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<VerifyResult: {self._headline()}>"

    def __str__(self) -> str:
        blocks = [[self._headline()], [*self._findings()], [*self._coverage()]]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def _headline(self) -> str:
        tried = f"the {counted(len(self.tried), 'size')} tried"
        if not self.ok:
            return f"Mismatch at {len(self.mismatches)} of {tried}"
        budgets = listed(sorted(set(self.cut_short.values())))
        return f"No mismatch at {tried}{f', but {budgets} cut the search short' if budgets else ''}"

    def _findings(self) -> Iterator[str]:
        kinds: dict[Hashable, dict[str, list[Mismatch]]] = defaultdict(lambda: defaultdict(list))
        for mismatch in self.mismatches:
            kinds[_kind(mismatch)][mismatch.condition].append(mismatch)
        # Each kind of mismatch is shown once. If there is room, it is shown for each condition.
        groups = [next(iter(kind.values())) for kind in kinds.values()]
        further = [group for kind in kinds.values() for group in list(kind.values())[1:]]
        room = max(MAX_SHOWN - len(groups), 0)
        for first, *others in groups + further[:room]:
            yield f"  at {_shown(first.sizes)}{f' and {len(others)} more' if others else ''}"
            yield f"    {first.message}"
            need = (
                "refuses every call" if first.condition == "False" else f"needs {first.condition}"
            )
            yield f"    result.contract {need}"
        if further[room:]:
            yield "  ... and more; .mismatches has them all"

    def _coverage(self) -> Iterator[str]:
        if self.contract.dims:
            yield "Tried"
        for dim in self.contract.dims:
            sizes = {each[dim] for each in self.tried}
            site = plan_of(self.contract).sources[dim][0].site
            span = f"{len(sizes)} sizes from {min(sizes)} to " if len(sizes) > 1 else "only "
            end = f"; cut short by {self.cut_short[dim]}" if dim in self.cut_short else ""
            yield f"  {dim} ({'' if site.size == dim else 'in '}{site}): {span}{max(sizes)}{end}"
        if self.ok and self._at_max_size:
            yield f"Not tried: {listed(self._at_max_size)} above max_size"
        if self.random_outputs:
            yield f"Compared with the model's random numbers: {listed(self.random_outputs)}"


def _kind(mismatch: Mismatch) -> Hashable:
    """What mismatches of one kind share: the path, and the problem without its numbers."""
    if mismatch.error is None:
        return mismatch.path, re.sub(r"-?\d+", "", mismatch.message.partition("; ")[0])
    return mismatch.path, math.isinf(mismatch.error)


def _shown(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{dim}={size}" for dim, size in sizes.items()) or "the fixed sizes"
