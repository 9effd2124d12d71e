"""A program's graph in the form that both a live program and an archive can give."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

MAX_STORED_ELEMENTS = 2**22
"""The values of a larger buffer are not read."""

RecordedSize: TypeAlias = int | str
"""A number, or a formula in torch's symbols as sympy's `srepr` writes it."""


class Variable(str):
    """The name of a tensor or a symbolic number, where it is an argument."""


class GraphCall(NamedTuple):
    """One call in a graph.

    Attributes:
        target: Such as `aten.add_.Tensor`, `higher_order.cond` or `_operator.add`.
        arguments: By name, without those that were left at their defaults. A function that has no
            schema has them by position. Each is a `Variable`, a body, a literal or a list of those.
        keywords: The names of the arguments that were passed by keyword.
        results: The variable for each result, or None for one that has none.
        node: What the call was read from.
        declared_writes: The arguments that a custom op says it writes. An archive does not tell.
    """

    target: str
    arguments: dict[Any, Any]
    keywords: Sequence[str]
    results: Sequence[Variable | None]
    node: Any
    declared_writes: Sequence[str] = ()


class OpGraph(Protocol):
    """The top-level graph of a program, or a body."""

    @property
    def inputs(self) -> Sequence[Variable | None]: ...

    @property
    def calls(self) -> Sequence[GraphCall]: ...

    @property
    def outputs(self) -> Sequence[Any]: ...

    def kind(self, variable: Variable) -> tuple[str, bool]:
        """The dtype, and whether the value may hold memory, which a number does not.

        The dtype has torch's name, which is `int64` for an int. It is "" if none is recorded.
        """

    def sizes(self, variable: Variable) -> Sequence[RecordedSize] | RecordedSize | None:
        """The shape of a tensor, or the value of a number."""

    def origin(self, call: GraphCall) -> tuple[str, str]:
        """The torch function that the model called, and the submodule that called it."""


class BodyArgument(NamedTuple):
    """A body, where it is an argument."""

    graph: OpGraph


@dataclass(frozen=True)
class StoredTensor:
    """A parameter, buffer or constant.

    Attributes:
        name: Its qualified name.
        memory: A key that is equal for tensors that share a storage.
        read: Gives its elements in row-major order, or None if they cannot be read.
    """

    name: str
    memory: Hashable
    read: Callable[[], Sequence[int] | None]


@dataclass(frozen=True)
class ProgramGraph:
    """A graph with what its inputs stand for.

    Attributes:
        paths: The path of each of the user's inputs.
        updated: The names of the stored tensors for which the graph returns new values.
        updated_inputs: The same for the user's inputs.
    """

    graph: OpGraph
    paths: Mapping[Variable, str]
    stored: Mapping[Variable, StoredTensor]
    updated: frozenset[str]
    updated_inputs: frozenset[str]
