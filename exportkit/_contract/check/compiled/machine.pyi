from collections.abc import Callable
from typing import Any, Literal

_Inputs = tuple[Any, ...]

class Check:
    def __init__(
        self,
        code: bytes,
        constants: tuple[Any, ...],
        results: tuple[int, ...],
        value_count: int,
        number_count: int,
        capsule: object,
        tensor_type: type,
        parameter_type: type,
        fallback: Callable[[tuple[Any, ...], dict[str, Any]], _Inputs | None],
        /,
    ) -> None: ...
    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> _Inputs | None:
        """The graph's inputs, or else the answer of the fallback."""
    def judge(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Literal[True] | _Inputs | None:
        """As `accept`, for a caller that only asks whether the result is None."""
    def alone(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> _Inputs | None:
        """As `accept`, but None in place of asking the fallback."""

def is_usable(capsule: object, /) -> bool: ...
def __getattr__(opcode: str) -> int: ...
