"""`checked_module`: a program as an `nn.Module` that refuses bad calls."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from typing_extensions import Self

from exportkit._contract import spec
from exportkit._contract.contract import InputContract, plan_of
from exportkit._errors import (
    FormatError,
    InputError,
    require_type,
)
from exportkit._graph.walk import placeholders
from exportkit._program.state.edits import copies_of_mutated_state
from exportkit._program.state.lookup import named_state
from exportkit._runtime.admission import Admission, admission_for
from exportkit._runtime.conversion import Devices, Dtypes, Kind, changes, kind_of, tied_views
from exportkit._runtime.layers import (
    Holder,
    Layer,
    WeightReader,
    convert_weights_,
    layer_at,
    weights_below,
)
from exportkit._runtime.records import Records, record_graph_, record_of, record_weight_
from exportkit._runtime.runner import Runner
from exportkit._stored import stored
from exportkit._tensors.copy import TensorCopier
from exportkit._torch.modules import Conversion, own_tensors
from exportkit._torch.storage import storage_key

_PICKLE_VERSION = 2


def checked_module(program: ExportedProgram, contract: InputContract | None = None) -> nn.Module:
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

    It takes any spelling that `InputContract.bind` does, and any strides for which it can give
    eager's result. `state_dict()` has the model's keys and gradients flow. Weights are shared with
    the program, except those that the graph mutates: the module has its own copy of these, so
    calling it never changes the program. It can be pickled, copied, moved, cast and pruned, and it
    raises `UnsupportedError` for a change that its graph could not follow.

    Args:
        program: The program to run. Later edits of its graph do not reach the module.
        contract: Conditions that a call must meet besides the program's own. The codes that it
            ignores are ignored for both.

    Returns:
        The module, which is called as the model is.

    Raises:
        GraphError: The contract is that of a program with other inputs.
    """
    if contract is not None:
        require_type("contract", contract, InputContract)
    return CheckedModule(program, admission_for(program, contract))


@dataclass
class _Parts:
    """All of a checked module but its weights. Copies share it, so it is replaced, never changed.

    Not a tuple: exporting a module leaves it with copies of the containers that it holds.

    Attributes:
        kinds: The devices and dtypes of the weights, or of the inputs if there are no weights.
        before: The parts from before the first conversion, whose calls the model may still take.
    """

    admission: Admission
    runner: Runner
    kinds: frozenset[Kind]
    before: _Parts | None = None
    weights: WeightReader = field(init=False)

    def __post_init__(self) -> None:
        self.weights = WeightReader(self.runner.state_names)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def converted(self, devices: Devices, dtypes: Dtypes) -> _Parts:
        if not devices and not dtypes:
            return self
        return _Parts(
            self.admission.converted(devices, dtypes),
            self.runner.moved(devices) if devices else self.runner,
            frozenset((devices.get(a, a), dtypes.get(b, b)) for a, b in self.kinds),
            self.before or self,
        )

    def as_data(self) -> dict[str, Any]:
        return {
            "contracts": (self.admission.contract, self.admission.own),
            "runner": self.runner,
            "kinds": self.kinds,
            "before": self.before and self.before.as_data(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> _Parts:
        before = data["before"] and cls.from_data(data["before"])
        return cls(Admission(*data["contracts"]), data["runner"], data["kinds"], before)


@stored
class CheckedModule(Holder):
    def __init__(self, program: ExportedProgram, admission: Admission) -> None:
        runner = Runner(program, spec.input_paths(plan_of(admission.contract).spec.arguments))
        state = named_state(program)
        values = {**program.state_dict, **{name: entry.value for name, entry in state.items()}}
        values |= copies_of_mutated_state(program)
        records: Records = {}
        for entry in program.module_call_graph:
            record_of(records, entry.fqn)
        for name, value in values.items():
            record_weight_(records, name, value, name in state and state[name].kind == "constant")
        record_graph_(records, program.graph, {each.node: name for name, each in state.items()})
        if "dtype" in plan_of(admission.contract).spec.ignore:
            records[""]["fixed_dtype"] = None
        super().__init__("", records)
        _add_state(self, program, values)
        self._exportkit = _Parts(admission, runner, _kinds(self, admission))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        parts = self._exportkit
        inputs = parts.admission.accept(args, kwargs)
        if inputs is None:
            try:
                inputs = parts.admission.flatten(args, kwargs)
            except InputError as refusal:
                return _run_as_before(self, refusal, args, kwargs)
        if parts.runner.state_names:
            return parts.runner.run([*parts.weights.read(self), *inputs])
        return parts.runner.run([*inputs])

    def extra_repr(self) -> str:
        return str(self._exportkit.admission.contract)

    def _exportkit_convert(self, conversion: Conversion, recurse: bool) -> None:
        devices, dtypes = changes(self._exportkit.kinds, conversion)
        has_weights = next(weights_below(self), None) is not None
        if not has_weights and self._exportkit_records[""]["fixed_dtype"]:
            dtypes = {}  # The cast does nothing to the model either.
        parts = self._exportkit.converted(devices, dtypes)
        convert_weights_(self, conversion, recurse, devices, dtypes)
        self._exportkit = parts

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copier = TensorCopier()
        for group in tied_views(_tensors(self)):
            for tensor in group:
                memo.setdefault(id(tensor), copier(tensor))
        result = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):  # Or the copy could never write its state outside it.
            vars(result).update(copy.deepcopy(super().__getstate__(), memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        extras = {
            "version": _PICKLE_VERSION,
            # Plain pickle gives each tensor a storage of its own.
            "ties": tied_views(_tensors(self)),
            # The `map_location` of `torch.load` shows in where these arrive.
            "devices": {weight.device: weight for weight in weights_below(self)},
        }
        return {**super().__getstate__(), "_exportkit": self._exportkit.as_data() | extras}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        data = state["_exportkit"]
        if isinstance(data, _Parts):
            _upgrade_(self, vars(data)["contract"], data.runner)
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


def _run_as_before(
    module: CheckedModule, refusal: InputError, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a call with the dtypes and devices from before a conversion, or raise the refusal.

    The model would take it if it has no weights, or was given weights of the old kind again, as
    `functional_call` does to a copy on the meta device. Some ops also mix dtypes.
    """
    parts = module._exportkit.before
    if parts is None:
        raise refusal
    new_kinds = {(each.device, each.dtype) for each in weights_below(module)} - parts.kinds
    moved = {device for device, _ in new_kinds} - {device for device, _ in parts.kinds}
    if moved or (new_kinds and parts.runner.writes):
        raise refusal
    try:
        inputs = parts.admission.flatten(args, kwargs)
        return parts.runner.run([*parts.weights.read(module), *inputs])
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


def _kinds(root: Holder, admission: Admission) -> frozenset[Kind]:
    leaves = plan_of(admission.contract).leaves.values()
    inputs = (kind_of(leaf) for leaf in leaves if isinstance(leaf, spec.TensorLeaf))
    return frozenset((t.device, t.dtype) for t in weights_below(root)) or frozenset(inputs)


def _upgrade_(root: CheckedModule, contract: InputContract, runner: Runner) -> None:
    """Complete a module that the first release pickled, which kept no records."""
    records: Records = {}
    for path, module in root.named_modules():
        record_of(records, path)
        for key, tensor in own_tensors(module).items():
            record_weight_(records, f"{path}.{key}".lstrip("."), tensor, is_constant=False)
        if path and type(module) is nn.Module:
            module.__class__ = Layer
        if isinstance(module, Holder):
            module._exportkit_path, module._exportkit_records = path, records
    names = dict(zip(placeholders(runner.module.graph), runner.state_names, strict=False))
    record_graph_(records, runner.module.graph, names)
    if "dtype" in plan_of(contract).spec.ignore:
        records[""]["fixed_dtype"] = None
    admission = Admission(contract, None)
    root._exportkit = _Parts(admission, runner, _kinds(root, admission))
