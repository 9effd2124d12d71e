"""`checked_module`: a program as an `nn.Module` that refuses bad calls."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from typing_extensions import Self

from exportkit._contract import spec
from exportkit._contract.check.spelling import Call
from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.read.program import read_program
from exportkit._contract.summary import summary
from exportkit._errors import FormatError, InputError, require_type
from exportkit._program.state.edits import copies_of_mutated_state
from exportkit._program.state.lookup import named_state
from exportkit._runtime.call_check import CallCheck, call_check_for
from exportkit._runtime.conversion import (
    Devices,
    Dtypes,
    TensorKind,
    changed_kinds,
    kind_of,
    tied_views,
)
from exportkit._runtime.index_checks import index_marks
from exportkit._runtime.layers import (
    Holder,
    WeightReader,
    convert_weights_,
    layer_at,
    weight_kinds,
    weights_below,
)
from exportkit._runtime.limit_check import LimitCheck, converted_limits, limits_as_data
from exportkit._runtime.old_pickles import upgrade_layers_
from exportkit._runtime.records import make_records
from exportkit._runtime.runner import Runner
from exportkit._stored import stored
from exportkit._tensors.copy import TensorCopier
from exportkit._torch.modules import Conversion, own_tensors
from exportkit._torch.storage import storage_key

_PICKLE_VERSION = 2


def checked_module(
    program: ExportedProgram, contract: InputContract | None = None, *, prepack: bool = False
) -> nn.Module:
    """A module that binds a call, checks it against the contract, and runs the program.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
        >>> module = ek.checked_module(program)
        >>> module(input=torch.randn(8, 4).T).shape
        torch.Size([4, 2])
        >>> module(torch.randn(4, 8).double())
        Traceback (most recent call last):
        exportkit.InputError: 1 problem with the inputs
        <BLANKLINE>
          input: expected f32[4, 8], got f64[4, 8]
            dtype is float64, but the program was exported with float32

    It also refuses a call that would crash on an index, such as a token id past the vocabulary.
    That error is an `IndexError` and a `RuntimeError` too.

    An argument may come by position or by keyword, as for `InputContract.bind`, and a tensor may
    have any strides for which the module can give the model's result. `state_dict()` has the
    model's keys, and gradients flow. Weights are shared with the program, except those that the
    graph mutates: the module has its own copy of these, so calling it never changes the program.
    The module can be pickled, copied, moved, cast and pruned. It raises `UnsupportedError` for a
    change that its graph could not follow, such as `eval()` after an export in training mode.

    Args:
        program: The program to run. Later edits of its graph do not reach the module.
        contract: Conditions that a call must meet besides the program's own. The codes that it
            ignores are ignored for both.
        prepack: Whether to pack the weights of linear layers and convolutions for the CPU's
            kernels, which is faster and takes more memory. A weight that changes is packed again.
            A call that needs gradients runs unpacked, so use `torch.no_grad()` or `freeze`.

    Returns:
        A module that takes the model's arguments and returns the model's result. For a call that
        breaks the contract, it raises `InputError` and changes nothing. Its `contract` is the one
        that was given, or else the program's, unless the model uses that name itself.

    Raises:
        GraphError: The contract was made for a program with other inputs.
        UnsupportedError: The program has an input or a condition that no contract can express.
        TypeError: `program` is not an `ExportedProgram`, or `contract` not an `InputContract`.
    """
    if contract is not None:
        require_type("contract", contract, InputContract)
    return CheckedModule(program, contract, bool(prepack))


@dataclass
class _Parts:
    """Everything in a checked module but its weights.

    Copies of the module share this object, so a change replaces it and never edits it. It is not a
    named tuple, because exporting a module replaces the tuples that it holds with copies.

    Attributes:
        kinds: The devices and dtypes of the weights, or of the inputs if there are no weights.
        limit_data: What `limits` is made from, if the graph's indices need a check.
        before: The parts as they were before the first move or cast. See `_run_unconverted`.
    """

    check: CallCheck
    runner: Runner
    kinds: frozenset[TensorKind]
    limit_data: dict[str, Any] | None = None
    before: _Parts | None = None
    weights: WeightReader = field(init=False)
    limits: LimitCheck | None = field(init=False)

    def __post_init__(self) -> None:
        self.weights = WeightReader(self.runner.state_names)
        data = self.limit_data
        self.limits = None if data is None else LimitCheck(data, self.check, self.runner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self.runner.packed is None:
            return self
        return replace(self, runner=self.runner.with_own_packs())

    @cached_property
    def contract(self) -> InputContract:
        return InputContract(self.limits.shown) if self.limits else self.check.contract

    def run(self, module: Holder, inputs: tuple[Any, ...], call: Call) -> Any:
        """Run a call for which `check` has given the graph's inputs."""
        weights = self.weights.read(module)
        if self.limits is None or is_compiling():
            return self.runner.run([*weights, *inputs], self.runner.module)
        return self.limits.run(weights, inputs, call)

    def converted(self, devices: Devices, dtypes: Dtypes) -> _Parts:
        if not devices and not dtypes:
            return self
        return _Parts(
            self.check.converted(devices, dtypes),
            self.runner.moved(devices) if devices else self.runner,
            frozenset((devices.get(a, a), dtypes.get(b, b)) for a, b in self.kinds),
            self.limit_data and converted_limits(self.limit_data, devices, dtypes),
            self.before or self,
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "contracts": (self.check.contract, self.check.own),
            "runner": self.runner,
            "kinds": self.kinds,
            "limits": self.limit_data,
            "before": self.before and self.before.as_data(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> _Parts:
        before = data["before"] and cls.from_data(data["before"])
        check = CallCheck(*data["contracts"])
        return cls(check, data["runner"], data["kinds"], data["limits"], before)


@stored
class CheckedModule(Holder):
    """The module that `checked_module` returns."""

    _exportkit: _Parts

    def __init__(
        self, program: ExportedProgram, contract: InputContract | None, prepack: bool
    ) -> None:
        analysis = read_program(program)
        limits = limits_as_data(program, analysis, contract)
        check = call_check_for(analysis.recorded if limits else analysis.spec(), contract)
        paths = spec.input_paths(plan_of(check.contract).spec.arguments)
        runner = Runner(program, paths, index_marks(analysis) if limits else {}, prepack)
        state = named_state(program)
        values = {**program.state_dict, **{name: entry.value for name, entry in state.items()}}
        values |= copies_of_mutated_state(program)
        if runner.packed is not None:
            runner.packed.prepare([values[name] for name in runner.state_names])
        records = make_records(
            program.graph,
            {entry.node: name for name, entry in state.items()},
            layers=[entry.fqn for entry in program.module_call_graph],
            weights=values,
            constants={name for name, entry in state.items() if entry.kind == "constant"},
        )
        super().__init__("", records)
        _add_state(self, program, values)
        _set_parts_(self, check, runner, limits)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        parts = self._exportkit
        runner = parts.runner
        # A trace has no values to read, and limits on its sizes would become guards.
        limits = parts.limits if parts.limits is None or not is_compiling() else None
        inputs = (limits or parts.check).accept(args, kwargs)
        if inputs is None:
            try:
                inputs = parts.check.flatten(args, kwargs)
            except InputError as error:
                refusal = limits.completed(error, (args, kwargs)) if limits else error
            else:
                return parts.run(self, inputs, (args, kwargs))
            return _run_unconverted(self, refusal, args, kwargs)
        weights = parts.weights.read(self) if runner.state_names else ()
        if limits is None:
            return runner.run([*weights, *inputs], runner.module)
        return limits.run_safe(weights, inputs)

    def __getattr__(self, name: str) -> Any:
        """Give `contract`, unless a weight or a layer of the model has that name."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "contract":
                raise
        return self._exportkit.contract

    def extra_repr(self) -> str:
        return summary(plan_of(self._exportkit.contract).spec)

    def _exportkit_convert(self, conversion: Conversion, recurse: bool) -> None:
        devices, dtypes = changed_kinds(self._exportkit.kinds, conversion)
        if self._exportkit_records[""]["fixed_dtype"] and not weight_kinds(self):
            dtypes = {}  # A cast does nothing to a model without weights, so it is not refused.
        parts = self._exportkit.converted(devices, dtypes)
        convert_weights_(self, conversion, recurse, devices, dtypes)
        self._exportkit = parts

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copier = TensorCopier()
        for group in tied_views(_tensors(self)):
            for tensor in group:
                memo.setdefault(id(tensor), copier(tensor))
        result = memo[id(self)] = object.__new__(type(self))
        # A tensor that is made in inference mode cannot be mutated outside that mode.
        with torch.inference_mode(False):
            vars(result).update(copy.deepcopy(super().__getstate__(), memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        extras = {
            "version": _PICKLE_VERSION,
            # Plain pickle gives each tensor a storage of its own, so loading ties these again.
            "ties": tied_views(_tensors(self)),
            # Where these weights arrive tells us the `map_location` that `torch.load` was given.
            "devices": {weight.device: weight for weight in weights_below(self)},
        }
        return {**super().__getstate__(), "_exportkit": self._exportkit.as_data() | extras}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        data = state["_exportkit"]
        if isinstance(data, _Parts):  # The first release pickled the object itself.
            upgrade_layers_(self, data.runner.module.graph, data.runner.state_names)
            _set_parts_(self, CallCheck(vars(data)["contract"], None), data.runner, None)
            return
        if data["version"] > _PICKLE_VERSION:
            raise FormatError(
                f"the module was pickled in format {data['version']}, but this exportkit reads up "
                f"to {_PICKLE_VERSION}; upgrade exportkit"
            )
        for first, *others in data["ties"]:
            for view in (each for each in others if storage_key(each) != storage_key(first)):
                place = first.untyped_storage(), view.storage_offset(), view.shape, view.stride()
                view.data = view.detach().new_empty(0).set_(*place)
        devices = {old: new.device for old, new in data["devices"].items() if new.device != old}
        self._exportkit = _Parts.from_data(data).converted(devices, {})


def _run_unconverted(
    module: CheckedModule, refusal: InputError, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a refused call as the module was before it was moved or cast, or raise the refusal.

    A converted model still takes its old inputs in three cases: it has no weights, it is given
    weights of the old kind again (as by `functional_call` on the meta device), or its ops accept
    mixed dtypes. A failed attempt must leave no trace, so a graph that writes is not tried with
    mixed dtypes.
    """
    parts = module._exportkit.before
    if parts is None:
        raise refusal
    new_kinds = weight_kinds(module) - parts.kinds
    moved = {device for device, _ in new_kinds} - {device for device, _ in parts.kinds}
    if moved or (new_kinds and parts.runner.writes):
        raise refusal
    try:
        return parts.run(module, parts.check.flatten(args, kwargs), (args, kwargs))
    except (InputError, RuntimeError):
        raise refusal from None


def _add_state(root: Holder, program: ExportedProgram, values: dict[str, Any]) -> None:
    """Register each weight under its qualified name."""
    kinds = {each.target: each.kind for each in program.graph_signature.input_specs}
    shared: dict[int, WeakSet[Holder]] = {}
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        owner = layer_at(root, path)
        is_unused_parameter = name not in kinds and isinstance(value, nn.Parameter)
        if kinds.get(name) is InputKind.PARAMETER or is_unused_parameter:
            owner.register_parameter(key, value)
            owner._exportkit_shared = shared
            shared.setdefault(id(value), WeakSet()).add(owner)
        elif isinstance(value, torch.Tensor):
            owner.register_buffer(key, value, persistent=name in program.state_dict)
        else:
            setattr(owner, key, value)


def _tensors(root: nn.Module) -> Iterable[torch.Tensor]:
    return (tensor for module in root.modules() for tensor in own_tensors(module).values())


def _set_parts_(
    root: CheckedModule, check: CallCheck, runner: Runner, limits: dict[str, Any] | None
) -> None:
    """Finish a module that has its weights and records."""
    plan = plan_of(check.contract)
    if "dtype" in plan.spec.ignore:
        root._exportkit_records[""]["fixed_dtype"] = None
    inputs = (kind_of(leaf) for leaf in plan.leaves.values() if isinstance(leaf, spec.TensorLeaf))
    root._exportkit = _Parts(check, runner, weight_kinds(root) or frozenset(inputs), limits)
