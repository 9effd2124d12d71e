"""`InputContract`. Importing this module does not import torch; checking a call does.

Other features use a contract through `plan_of` and `checker_of`, and make one from a spec.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Self

from exportkit._contract.plan import Plan
from exportkit._contract.rename import checked_names, renamed
from exportkit._contract.restrict import Ends, restricted
from exportkit._contract.spec import CODES, Spec, essence, output_leaves
from exportkit._contract.summary import summary, unproven_of
from exportkit._contract.views import InputView, input_spec
from exportkit._errors import UnsupportedError, Violation, require_choice, require_type
from exportkit._stored import stored
from exportkit._symbolic.expressions import render
from exportkit._symbolic.intervals import DimRange, dim_range
from exportkit._symbolic.simplify import simplified
from exportkit._text import counted, listed

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from exportkit._contract.check.checker import Checker
    from exportkit._contract.convert.converter import Converter


@stored
class InputContract:
    """What a program needs of its inputs, ready to check calls against.

    Examples:
        >>> batch = torch.export.Dim("batch", min=1, max=64)
        >>> model, example = torch.nn.Linear(8, 2), torch.randn(4, 8)
        >>> program = torch.export.export(model, (example,), dynamic_shapes=[{0: batch}])
        >>> contract = ek.InputContract.from_program(program)
        >>> contract.check(torch.randn(16, 8))
        >>> print(*contract.violations(torch.randn(100, 8)))
        input: axis 0 is 100, but batch must be between 1 and 64

    Make one with `from_program`, `from_file` or `from_json`. A contract holds no graph and no
    weights. It is immutable, pickles, and can be shared between threads. Two contracts are equal if
    they say the same, whatever the examples and the layers of their programs were.
    """

    def __init__(self, _spec: Spec, /) -> None:
        if not isinstance(_spec, Spec):
            raise TypeError("make a contract with InputContract.from_program(program)")
        self._plan = Plan(_spec)

    @classmethod
    def from_program(
        cls,
        program: ExportedProgram,
        *,
        strict: bool = False,
        ignore: Iterable[str] = (),
        values: bool = False,
    ) -> Self:
        """The contract of a live, loaded or decomposed program.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> contract = ek.InputContract.from_program(program, ignore=["device"])
            >>> contract.check(torch.empty(4, 8, device="meta"))

        Args:
            program: The program, which is left as it is.
            strict: Also hold calls to the recorded order of dict keys, to the recorded strides,
                and to the lower bound of 2 that torch assumes for a dynamic size.
            ignore: Violation codes to pass over, such as `"device"`.
            values: Also read the elements of the inputs that index, and hold calls to all the
                limits that keep those indices in range.

        Returns:
            A contract that keeps no reference to the program.

        Raises:
            UnsupportedError: A condition on sizes cannot be understood, the inputs are past a
                limit, or `ignore` has an unknown code.
        """
        from exportkit._contract.read.program import read_program

        contract = cls(with_options(read_program(program).spec(), strict, ignore, values))
        contract._checker  # noqa: B018  # Made now, so that the first call does not wait.
        return contract

    @classmethod
    def from_json(
        cls,
        text: str | bytes,
        *,
        strict: bool = False,
        ignore: Iterable[str] = (),
        values: bool = False,
    ) -> Self:
        """The contract that `to_json` wrote, in this or any earlier release.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> ek.InputContract.from_json(ek.InputContract.from_program(program).to_json())
            <InputContract of 1 input and 0 dims>

        Args:
            text: The JSON.
            strict: As in `from_program`. Each option adds to the one that was stored.
            ignore: Codes to pass over, besides those that were stored.
            values: As in `from_program`.

        Returns:
            A contract with the same verdicts and messages as the one that was stored.

        Raises:
            FormatError: The text is damaged, of another kind, past a limit, or too new.
        """
        from exportkit._contract.json.read import read_contract

        require_type("text", text, str, bytes, advice="from_file takes a path")
        return cls(with_options(read_contract(text), strict, ignore, values))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        strict: bool = False,
        ignore: Iterable[str] = (),
        values: bool = False,
        name: str | None = None,
    ) -> Self:
        """The contract in a file that holds `to_json()`, or in the file of a model.

        A contract that `embed` stored is read from a saved program, an AOTInductor package or an
        `.onnx` file. A saved program needs none: its JSON and the buffers that hold indices are
        read. That JSON does not say if two examples were one tensor, so such a contract never
        reports `aliased`. Nothing is unpickled or executed, and torch is not imported.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> torch.export.save(program, "model.pt2")
            >>> print(ek.InputContract.from_file("model.pt2").inputs["input"])
            f32[4, 8]

        Args:
            path: The file. Its content decides how it is read, whatever its suffix.
            strict: As in `from_program`. Each option adds to the one that was stored.
            ignore: Codes to pass over, besides those that were stored.
            values: As in `from_program`.
            name: Which program to read, if the file is an archive that holds several.

        Returns:
            The stored contract, or that of the saved program.

        Raises:
            FormatError: The file is damaged, of another kind, past a limit, or too new, or `name`
                does not pick a program. The message then lists the names.
            OSError: The file cannot be opened.
        """
        from exportkit._contract.files import load

        require_type("path", path, str, os.PathLike)
        require_type("name", name, str, type(None))
        return cls(with_options(load(path, name).spec, strict, ignore, values))

    def to_json(self) -> str:
        """The contract as versioned JSON. The same contract always gives the same text.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> text = ek.InputContract.from_program(program).to_json()
            >>> print(ek.InputContract.from_json(text))
            Inputs
              input  f32[4, 8]  cpu
            Outputs
              output  f32[4, 2]  cpu

        Raises:
            UnsupportedError: A dict key, or the context of a custom class, cannot be stored.
        """
        from exportkit._contract.json.write import write_contract

        return write_contract(self._plan.spec)

    def embed(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Store the contract in a saved program, an AOTInductor package or an `.onnx` file.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> torch.export.save(program, "model.pt2")
            >>> contract = ek.InputContract.from_program(program, ignore=["device"])
            >>> contract.embed("model.pt2")
            >>> ek.InputContract.from_file("model.pt2") == contract
            True

        `load` and `from_file` then use it, and the file still opens in its usual loader. An earlier
        contract is replaced. The file is copied in pieces beside itself and then renamed, so it is
        never half written, and its weights are never all in memory.

        Args:
            path: The file.
            name: Which model the contract is for, if the file is an archive that holds several.

        Raises:
            GraphError: The contract does not fit the model. The file is as it was.
            FormatError: The file is damaged or of another kind, or `name` does not pick a model.
            UnsupportedError: The runtime cannot do what the model does, such as write to an input.
            OSError: The file cannot be read or replaced.
        """
        from exportkit._contract.deployed.embed import embed

        require_type("path", path, str, os.PathLike)
        require_type("name", name, str, type(None))
        embed(self._plan, path, name)

    @cached_property
    def inputs(self) -> Mapping[str, InputView]:
        """Each input by its path, such as `batch['image']`, in the order of the call."""
        plan = self._plan
        return MappingProxyType(
            {
                path: input_spec(leaf, plan.ranges, plan.elements.get(path, ()))
                for path, leaf in plan.leaves.items()
            }
        )

    @cached_property
    def outputs(self) -> Mapping[str, InputView] | None:
        """Each output by its path, such as `output` or `output['logits']`.

        It is None if they are not known, as for a contract file of version 1.
        """
        spec, ranges = self._plan.spec, self._plan.ranges
        views = {path: input_spec(leaf, ranges, ()) for path, leaf in output_leaves(spec).items()}
        return None if spec.outputs is None else MappingProxyType(views)

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """What the dims must meet besides their ranges, in the simplest form that was found."""
        plan = self._plan
        return tuple(render(each.expr) for each in simplified(plan.held.conditions, plan.ranges))

    @cached_property
    def dims(self) -> Mapping[str, DimRange]:
        """Each dynamic dim by its name."""
        ranges = self._plan.ranges
        return MappingProxyType({name: dim_range(name, ranges[name]) for name in ranges})

    @property
    def unproven(self) -> tuple[str, ...]:
        """A line for each indexing op that may crash on a call that meets all of the limits."""
        return unproven_of(self._plan.spec)

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Refuse a call that the program cannot take.

        Each argument must come as it did at export, by position or by keyword and in the same
        kinds of container. `bind` takes the other ways to write the same call.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> ek.InputContract.from_program(program).check(torch.randn(4, 9))
            Traceback (most recent call last):
            exportkit.InputError: 1 problem with the inputs
            <BLANKLINE>
              input: expected f32[4, 8], got f32[4, 9]
                axis 1 is 9, but the program was exported with 8

        Raises:
            InputError: It lists every problem, in its text and in `violations`.
        """
        checker = self._checker
        if (checker.in_python if checker.is_traced() else checker.judge)(args, kwargs) is None:
            explanation = checker.explain(args, kwargs)
            if explanation.violations:
                raise explanation.error()

    def violations(self, /, *args: Any, **kwargs: Any) -> tuple[Violation, ...]:
        """The problems that `check` would raise, which are none for a good call.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
            >>> contract = ek.InputContract.from_program(program)
            >>> [found.code for found in contract.violations(torch.ones(4, 9, dtype=torch.int64))]
            ['dtype', 'size']
        """
        if self._checker.accept(args, kwargs) is not None:
            return ()
        return self._checker.explain(args, kwargs).violations

    def bind(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check a call in any spelling, and return it spelled as the program was exported.

        An argument may come by position or by keyword, a list for a tuple, any mapping for a
        dict, and keys in any order. The caller's containers are not changed.

        Examples:
            >>> program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
            >>> ek.InputContract.from_program(program).bind(input=torch.zeros(2))
            ((tensor([0., 0.]),), {})

        Returns:
            The `(args, kwargs)` with which to call the program.

        Raises:
            InputError: Something other than the spelling is wrong.
        """
        return self._checker.bind(args, kwargs)

    def sizes(self, /, *args: Any, **kwargs: Any) -> dict[str, int]:
        """Check a call in any spelling, and return the value of each dim in it.

        Examples:
            >>> shapes = [{0: torch.export.Dim("batch")}]
            >>> program = ek.export(torch.nn.ReLU(), (torch.ones(4, 8),), dynamic_shapes=shapes)
            >>> ek.InputContract.from_program(program).sizes(torch.ones(3, 8))
            {'batch': 3}

        Raises:
            InputError: The contract refuses the call.
        """
        return self._checker.sizes(args, kwargs)

    def convert(
        self,
        request: Mapping[str, Any],
        *,
        extra: Literal["refuse", "drop"] = "refuse",
        to: Literal["torch", "numpy"] = "torch",
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Make a checked call from a request, such as parsed JSON or a tokenizer's output.

        Examples:
            >>> program = ek.export(torch.nn.Embedding(1000, 8), (torch.tensor([1, 2]),))
            >>> contract = ek.InputContract.from_program(program)
            >>> contract.convert({"input": [101, 7.0]})
            ((tensor([101,   7]),), {})
            >>> contract.convert({"input": [101.7, 7]})
            Traceback (most recent call last):
            exportkit.InputError: 1 problem with the inputs
            <BLANKLINE>
              input: element [0] is 101.7, but must be a whole number that int64 can hold

        No value is lost, except that floats are rounded to the program's precision. Elements are
        checked as with `values=True`. Constants may be left out.

        Args:
            request: The value of each argument by its name. A tensor may be nested lists, a NumPy
                array or a tensor, and a container may be a mapping or a list.
            extra: Whether a key that the program does not take is refused or dropped.
            to: Whether to make tensors on the contract's device, or NumPy arrays. The latter
                imports no torch.

        Returns:
            `(args, kwargs)`, spelled as the program was exported. An array or a tensor that needed
            no conversion shares its memory with the request's.

        Raises:
            InputError: It lists every problem of the request, even one that is no mapping.
            ValueError: `extra` or `to` is none of its choices.
        """
        require_choice("extra", extra, "refuse", "drop")
        require_choice("to", to, "torch", "numpy")
        return self._converter.convert(request, extra == "drop", to == "torch")

    def json_schema(self) -> dict[str, Any]:
        """The requests that `convert` takes, as JSON Schema 2020-12.

        Examples:
            >>> program = ek.export(torch.nn.Embedding(1000, 8), (torch.tensor([1, 2]),))
            >>> ek.InputContract.from_program(program).json_schema()["properties"]["input"]["items"]
            {'type': 'integer', 'minimum': 0, 'maximum': 999}

        It accepts every good request that uses each dtype's own JSON type, and some bad ones, since
        a schema cannot say that sizes must agree.

        Raises:
            UnsupportedError: An input is a custom object, which JSON cannot hold.
        """
        from exportkit._contract.emit.json_schema import json_schema

        return json_schema(self._plan)

    def restrict(
        self,
        *,
        dims: Mapping[str, Ends] | None = None,
        values: Mapping[str, Ends] | None = None,
        conditions: Iterable[str] = (),
    ) -> Self:
        """A contract that accepts only the calls of this one that also meet the restrictions.

        Examples:
            >>> shapes = [{0: torch.export.Dim("batch", max=64)}]
            >>> program = ek.export(torch.nn.ReLU(), (torch.ones(4, 8),), dynamic_shapes=shapes)
            >>> contract = ek.InputContract.from_program(program)
            >>> print(contract.restrict(dims={"batch": (1, 100)}).dims["batch"])
            batch: between 1 and 64

        If this contract ignores the violation code of a restriction, the new one does not.

        Args:
            dims: A range for some dims, by name: `(min, max)` with both ends included and None
                for an end that stays, or one int.
            values: Such a range for the elements of some integer tensors, by path. The new
                contract then has `values=True`.
            conditions: Tests on the dims in Python's syntax, such as `"batch*seq <= 8192"`. They
                are parsed, and never executed.

        Raises:
            ValueError: A name is unknown, a condition cannot be read, or no call would be left.
                The message then names the restrictions and conditions that conflict.
        """
        dims, values = {} if dims is None else dims, {} if values is None else values
        return type(self)(restricted(self._plan, dims, values, conditions))

    def rename(self, names: Mapping[str, str]) -> Self:
        """The same contract with other names for some dims.

        Examples:
            >>> shapes = [{0: torch.export.Dim.DYNAMIC}]
            >>> program = ek.export(torch.nn.ReLU(), (torch.ones(4, 8),), dynamic_shapes=shapes)
            >>> contract = ek.InputContract.from_program(program)
            >>> (symbol,) = contract.dims
            >>> print(contract.rename({symbol: "batch"}).inputs["input"])
            f32[batch, 8]

        Args:
            names: The new name of each dim, by its old one.

        Raises:
            ValueError: A dim is unknown, a name is no Python name, or two dims would share one.
        """
        spec = self._plan.spec
        return type(self)(renamed(spec, checked_names(spec, names)))

    def sample(
        self, sizes: Mapping[str, int] | None = None, *, seed: int = 0
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments and keyword arguments that the contract accepts.

        Examples:
            >>> shapes = [{0: torch.export.Dim("batch")}]
            >>> model, example = torch.nn.Linear(8, 2), torch.randn(4, 8)
            >>> program = torch.export.export(model, (example,), dynamic_shapes=shapes)
            >>> (x,), _ = ek.InputContract.from_program(program).sample({"batch": 3})
            >>> x.shape
            torch.Size([3, 8])

        Integers that index lie inside their limits, and include the first and the last value.

        Args:
            sizes: The values of some dims, by name. The others are chosen, and stay small.
            seed: The same seed gives the same inputs. torch's global generator is not used.

        Returns:
            `(args, kwargs)`, spelled as the program was exported.

        Raises:
            ExportKitError: No inputs have these sizes. The message names the condition.
        """
        from exportkit._contract.sample.calls import sample

        return sample(self._plan, sizes, seed)

    @cached_property
    def _checker(self) -> Checker:
        from exportkit._contract.check.checker import Checker
        from exportkit._contract.check.tensors import TENSORS

        return Checker(self._plan, TENSORS)

    @cached_property
    def _converter(self) -> Converter:
        from exportkit._contract.convert.converter import Converter

        return Converter(self._plan)

    def __eq__(self, other: object) -> bool:
        """Whether both say the same of inputs, outputs and options. `diff` compares meanings."""
        if not isinstance(other, InputContract):
            return NotImplemented
        return essence(self._plan.spec) == essence(other._plan.spec)

    def __hash__(self) -> int:
        return hash((tuple(self._plan.leaves), tuple(self._plan.ranges.items())))

    def __reduce__(self) -> tuple[type[Self], tuple[Spec]]:
        return type(self), (self._plan.spec,)

    def __str__(self) -> str:
        return summary(self._plan.spec)

    def __repr__(self) -> str:
        inputs, dims = counted(len(self._plan.leaves), "input"), counted(len(self.dims), "dim")
        return f"<InputContract of {inputs} and {dims}>"


def plan_of(contract: InputContract) -> Plan:
    """What the contract requires of a call. `plan.spec` is what it was made from."""
    return contract._plan


def checker_of(contract: InputContract) -> Checker:
    """The object that checks calls against the contract."""
    return contract._checker


def with_options(spec: Spec, strict: bool, ignore: Iterable[str], values: bool) -> Spec:
    require_type("ignore", ignore, Iterable, advice="give a list of violation codes")
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := sorted(map(repr, codes.difference(CODES))):
        raise UnsupportedError(f"cannot ignore {listed(unknown)}; the codes are {listed(CODES)}")
    strict, values = spec.strict or bool(strict), spec.values or bool(values)
    return replace(spec, strict=strict, ignore=spec.ignore | codes, values=values)
