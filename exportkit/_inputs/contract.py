"""`InputContract`. Importing this module does not import torch; checking a call does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from exportkit._errors import UnsupportedError, Violation
from exportkit._inputs.plan import make_plan
from exportkit._inputs.spec import CODES, Spec
from exportkit._inputs.text import counted, listed, summary
from exportkit._inputs.views import DimRange, InputSpec, dim_range, input_spec

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from exportkit._inputs.check import Accept
    from exportkit._inputs.checker import Checker


class InputContract:
    """Everything that a program records about its inputs, ready to check calls against.

    >>> batch = torch.export.Dim("batch", min=1, max=64)
    >>> model, example = torch.nn.Linear(8, 2), torch.randn(4, 8)
    >>> program = torch.export.export(model, (example,), dynamic_shapes=[{0: batch}])
    >>> contract = ek.InputContract.from_program(program)
    >>> contract.check(torch.randn(16, 8))
    >>> print(*contract.violations(torch.randn(100, 8)))
    input: axis 0 is 100, but batch must be between 1 and 64

    Make one with `from_program`, `from_file` or `from_json`. A contract holds no graph and no
    weights. It is immutable, pickles, and can be shared between threads.
    """

    def __init__(self, _spec: Spec, /) -> None:
        if not isinstance(_spec, Spec):
            raise TypeError("make a contract with InputContract.from_program(program)")
        self._spec = _spec
        self._plan = make_plan(_spec)

    @classmethod
    def from_program(
        cls, program: ExportedProgram, *, strict: bool = False, ignore: Iterable[str] = ()
    ) -> Self:
        """The contract of a live, loaded or decomposed program.

        Args:
            program: The program, which is left as it is.
            strict: Also hold calls to the recorded order of dict keys, to the recorded strides,
                and to the lower bound of 2 that torch assumes for a dynamic size.
            ignore: Violation codes to pass over, such as `"device"`.

        Raises:
            UnsupportedError: A condition on sizes cannot be understood, the inputs are past a
                limit, or `ignore` has an unknown code.
        """
        from exportkit._inputs.from_program import read_program

        contract = cls(_with_options(read_program(program), strict, ignore))
        contract._accept  # noqa: B018  # Generated now, so that the first call does not wait.
        return contract

    @cached_property
    def inputs(self) -> Mapping[str, InputSpec]:
        """Each input by its path, such as `batch['image']`, in the order of the call."""
        leaves, ranges = self._plan.leaves, self._plan.ranges
        return MappingProxyType({path: input_spec(leaf, ranges) for path, leaf in leaves.items()})

    @cached_property
    def dims(self) -> Mapping[str, DimRange]:
        """Each dynamic dim by its name."""
        ranges = self._plan.ranges
        return MappingProxyType({name: dim_range(name, ranges[name]) for name in ranges})

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Refuse a call that the program cannot take, spelled as it is.

        Raises:
            InputError: It lists every problem, in its text and in `violations`.
        """
        if self._accept(args, kwargs) is None:
            explanation = self._checker.explain(args, kwargs)
            if explanation.violations:
                raise explanation.error()

    def violations(self, /, *args: Any, **kwargs: Any) -> tuple[Violation, ...]:
        """The problems that `check` would raise, which are none for a good call."""
        if self._accept(args, kwargs) is not None:
            return ()
        return self._checker.explain(args, kwargs).violations

    def bind(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check a call in any spelling, and return it spelled as the program was exported.

        An argument may come by position or by keyword, a list for a tuple, any mapping for a
        dict, and keys in any order. The caller's containers are not changed.

        Raises:
            InputError: Something other than the spelling is wrong.
        """
        return self._checker.bind(args, kwargs)

    @cached_property
    def _checker(self) -> Checker:
        from exportkit._inputs.checker import Checker

        return Checker(self._plan)

    @cached_property
    def _accept(self) -> Accept:
        return self._checker.accept

    def __reduce__(self) -> tuple[type[Self], tuple[Spec]]:
        return type(self), (self._spec,)

    def __str__(self) -> str:
        return summary(self._spec)

    def __repr__(self) -> str:
        inputs, dims = counted(len(self._plan.leaves), "input"), counted(len(self.dims), "dim")
        return f"<InputContract of {inputs} and {dims}>"


def _with_options(spec: Spec, strict: bool, ignore: Iterable[str]) -> Spec:
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := sorted(map(repr, codes.difference(CODES))):
        raise UnsupportedError(f"cannot ignore {listed(unknown)}; the codes are {listed(CODES)}")
    return replace(spec, strict=spec.strict or strict, ignore=spec.ignore | codes)
