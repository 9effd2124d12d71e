"""What `summarize` returns, and its text."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from exportkit._errors import UnsupportedValueError, require_type
from exportkit._stored import stored
from exportkit._text import listed, table

_MOST_ROWS = 40


@stored
@dataclass(frozen=True, kw_only=True)
class ModuleSummary:
    """The costs of one module, with those of its submodules.

    Attributes:
        ops: The number of calls that make or write a tensor. A loop's are counted once.
        flops: The floating-point operations of those calls.
        weight_bytes: The memory of its parameters, buffers and constants. Tied ones count once.
    """

    ops: int
    flops: int
    weight_bytes: int


@stored
@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """The result of `summarize`.

    Attributes:
        sizes: The value of each dim for which the figures hold.
        flops: The floating-point operations of one call, by torch's formulas.
        weight_bytes: The memory of all the weights.
        peak_bytes: The most memory that activations take at once, if each is freed after its last
            use. Inputs, weights and the scratch space of kernels are not part of it.
        modules: The costs of each module by its qualified name. The whole model's is `""`.
        uncounted: The number of calls of each op that computes something but adds nothing to
            `flops`, because torch has no formula for it.
        notes: Sentences that say what else the figures leave out.
    """

    sizes: dict[str, int]
    flops: int
    weight_bytes: int
    peak_bytes: int
    modules: dict[str, ModuleSummary]
    uncounted: dict[str, int]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Summary: {self._headline()}>"

    def __str__(self) -> str:
        return self.table()

    def table(self, depth: int | None = None) -> str:
        """The summary as text. `str` gives the same with no `depth`.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),))
            >>> print(ek.summarize(program).table(depth=0))
            48 FLOPs, 40 B of weights, and 24 B of activations at the peak.
            <BLANKLINE>
            module   ops  FLOPs  weights
            (model)    1     48     40 B

        Args:
            depth: How many levels of modules to show. By default, as many as fit in 40 rows.
        """
        require_type("depth", depth, int, type(None))
        if depth is not None and depth < 0:
            raise UnsupportedValueError(f"depth must be 0 or more, but got {depth}")
        levels = {name: name.count(".") + bool(name) for name in self.modules}
        if depth is None:
            left_out = sorted(levels.values())[_MOST_ROWS:]
            depth = max(left_out[0] - 1, 1) if left_out else max(levels.values())
        rows = [
            [name or "(model)", f"{each.ops:,}", _count(each.flops), _bytes(each.weight_bytes)]
            for name, each in self.modules.items()
            if levels[name] <= depth
        ]
        ops = [f"{op} ({count:,})" for op, count in self.uncounted.items()]
        notes = [*([f"No formula counts {listed(ops)}."] if ops else []), *self.notes]
        parts = [f"{self._headline()}.", table([["module", "ops", "FLOPs", "weights"], *rows], 3)]
        parts += [textwrap.fill(note, 96, break_long_words=False) for note in notes]
        return "\n\n".join(parts)

    def _headline(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return (
            f"{sizes and f'At {sizes}: '}{_count(self.flops)} FLOPs, {_bytes(self.weight_bytes)} "
            f"of weights, and {_bytes(self.peak_bytes)} of activations at the peak"
        )


def _scaled(number: int, base: int, units: list[str]) -> str:
    power = max((p for p in range(len(units)) if number >= base**p), default=0)
    return f"{number / base**power:.{1 if power else 0}f} {units[power]}".rstrip()


def _count(number: int) -> str:
    return _scaled(number, 1000, ["", "k", "M", "G", "T", "P"])


def _bytes(number: int) -> str:
    return _scaled(number, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])
