"""Hypothesis strategies. Hypothesis is optional: `pip install hypothesis`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from exportkit._contract.contract import InputContract, plan_of
from exportkit._errors import UnsupportedTypeError, require_type

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["inputs"]


def inputs(
    contract: InputContract, *, sizes: Mapping[str, int] | None = None
) -> SearchStrategy[tuple[tuple[Any, ...], dict[str, Any]]]:
    """A strategy of `(args, kwargs)` that the contract accepts. It shrinks toward small sizes.

    Examples:
        >>> import exportkit.testing, hypothesis
        >>> batch = torch.export.Dim("batch", min=1, max=64)
        >>> model, example = torch.nn.Linear(8, 2), torch.randn(4, 8)
        >>> program = torch.export.export(model, (example,), dynamic_shapes=[{0: batch}])
        >>> calls = exportkit.testing.inputs(ek.InputContract.from_program(program))
        >>> args, kwargs = hypothesis.find(calls, lambda call: len(call[0][0]) > 2)
        >>> args[0].shape
        torch.Size([3, 8])

    The values are those of `InputContract.sample`. Unlike it, the strategy also gives size 0
    where the contract accepts that.

    Args:
        contract: The contract that every call passes.
        sizes: Dims to pin, by name.

    Returns:
        The strategy, for `hypothesis.given`.

    Raises:
        InputError: The sizes cannot be met.
        ImportError: Hypothesis is not installed.
    """
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError("exportkit.testing needs Hypothesis; pip install hypothesis") from error
    from exportkit._contract.sample.calls import call_at, pins_of, search_for
    from exportkit._symbolic.search import MOST_STEPS

    require_type("contract", contract, InputContract, error=UnsupportedTypeError)
    plan, pins = plan_of(contract), pins_of(sizes)
    search = search_for(plan, pins)
    search.pick(pins, lambda: 0, start=0)  # A refusal comes now, and not in the middle of a test.

    @strategies.composite
    def calls(draw: strategies.DrawFn) -> tuple[tuple[Any, ...], dict[str, Any]]:
        found = search.pick(pins, lambda: draw(strategies.integers(0, MOST_STEPS)), start=0)
        return call_at(plan, found, draw(strategies.integers(0, 2**32 - 1)))

    return calls()
