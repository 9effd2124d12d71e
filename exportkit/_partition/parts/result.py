"""What `partition` returns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from exportkit._errors import require_type
from exportkit._partition.parts.link import link_parts
from exportkit._runtime.guards.api import Checked
from exportkit._stored import stored
from exportkit._text import counted, listed


@stored
@dataclass(frozen=True, kw_only=True)
class UnsupportedOp:
    """The calls of one op in one module that stayed outside the parts, for one reason.

    Attributes:
        op: The op's full name, such as `"aten.gelu.default"`.
        module: The qualified name of the innermost module, or `""` for the model itself.
        nodes: The names of the calls, in order.
        reason: Why they stayed outside, such as `"it is not supported"`.
    """

    op: str
    module: str
    nodes: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return _line([self])


@dataclass(frozen=True, kw_only=True, eq=False)
class Partition:
    """A program whose supported nodes have been grouped into parts.

    Attributes:
        program: Computes what the original does, and is called in the same way. It runs each part
            with a `wrap` call of a body named `part_0`, `part_1` and so on.
        parts: The parts, in the order in which they run. Each takes tensors and ints by position,
            and returns a tuple of tensors.
        unsupported: What stayed outside the parts, by op and module.
    """

    program: ExportedProgram = field(repr=False)
    parts: tuple[ExportedProgram, ...] = field(repr=False)
    unsupported: tuple[UnsupportedOp, ...] = ()

    def link(self, compiled: Iterable[Callable[..., Any]]) -> Checked:
        """Return a callable that runs the program with compiled parts in the place of its own.

        Examples:
            >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh())
            >>> x = torch.ones(4, 2)
            >>> result = ek.partition(ek.export(model, (x,)), lambda node: node.name == "linear")
            >>> run = result.link(ek.checked_module(part) for part in result.parts)
            >>> torch.equal(run(x), model(x))
            True

        Args:
            compiled: A callable for each part, in order, that takes and returns what the part does.
                Its results may have any strides.

        Returns:
            A `guard` with the program's contract, which is called as the model is. It has its own
            copy of the state that the program mutates.

        Raises:
            TypeError: `compiled` holds something that is not callable.
            ValueError: It does not have one callable for each part.
            GraphError: `program` does not call the parts.
        """
        require_type("compiled", compiled, Iterable, advice="give a callable for each part")
        callables = list(compiled)
        for index, each in enumerate(callables):
            is_program = isinstance(each, ExportedProgram)
            if is_program or not callable(each):
                advice = "; checked_module runs a program" if is_program else ""
                kind = type(each).__name__
                raise TypeError(f"compiled[{index}] must be callable, but got {kind}{advice}")
        if len(callables) != len(self.parts):
            raise ValueError(
                f"compiled has {counted(len(callables), 'callable')}, but the partition has "
                f"{counted(len(self.parts), 'part')}"
            )
        return link_parts(self.program, self.parts, callables)

    def __str__(self) -> str:
        groups = defaultdict(list)
        for entry in self.unsupported:
            groups[entry.op, entry.reason].append(entry)
        outside = counted(sum(len(entry.nodes) for entry in self.unsupported), "call")
        lines = (f"  {_line(entries)}" for entries in groups.values())
        return "\n".join([f"{counted(len(self.parts), 'part')}, and {outside} outside", *lines])


def _line(entries: list[UnsupportedOp]) -> str:
    """One line for entries that differ only in their modules."""
    calls = counted(sum(len(entry.nodes) for entry in entries), "call")
    modules = listed(entry.module or "the model itself" for entry in entries)
    return f"{entries[0].op}: {calls} in {modules} ({entries[0].reason})"
