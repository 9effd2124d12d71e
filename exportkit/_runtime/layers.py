"""The modules in which a checked module keeps its weights, under the names that the model uses.

They only hold weights, because the graph runs all the ops. So they refuse any change that would
have made the model run other ops, such as `eval()` on a dropout, a hook, or a different layer.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast
from weakref import WeakSet

import torch
from torch import nn
from typing_extensions import Self

from exportkit._errors import UnsupportedError
from exportkit._runtime.conversion import (
    Devices,
    Dtypes,
    TensorKind,
    changed_kinds,
    converted_tensors,
)
from exportkit._runtime.records import Records
from exportkit._runtime.replacement import differences, ran_without
from exportkit._stored import stored
from exportkit._tensors.overlap import overlaps_itself
from exportkit._torch.modules import (
    WEIGHT_HOOKS,
    Conversion,
    Convertible,
    convert_,
    holder_of,
    hooks_of,
    own_tensors,
    read_quickly,
)


class Holder(Convertible):
    """The base class of a checked module and of its layers.

    A model's weights and submodules can have any name, so every attribute that is added here begins
    with `_exportkit`, and helpers are functions and not methods.
    """

    _exportkit_path: str
    _exportkit_records: Records
    _exportkit_shared: Mapping[int, WeakSet[Holder]] = {}
    """The holders of each parameter that is shared with the model, by `id`. Copies share none."""
    _exportkit_values: Mapping[str, torch.Tensor] = {}
    """The values of its constants, kept while the constants are on the meta device."""

    def __init__(self, path: str, records: Records) -> None:
        super().__init__()
        self._exportkit_path = path
        self._exportkit_records = records
        record = records[path]
        self.training = bool(record["training_op"] or not record["eval_op"])

    def train(self, mode: bool = True) -> Self:
        record = self._exportkit_records[self._exportkit_path]
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        if not mode and record["training_op"]:
            raise UnsupportedError(
                f"eval() would not change {record['training_op']}, which was recorded in training "
                "mode; call eval() on the model and export it again"
            )
        if mode and record["eval_op"] and not record["training_op"]:
            warnings.warn(
                f"train() does not change {record['eval_op']}, which was recorded in eval mode; "
                "to train with it, call train() on the model and export it again",
                stacklevel=2,
            )
        holders, others = _below(self)
        for holder in holders:
            holder.training = mode
        for module in others:
            module.train(mode)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            _require_same_ops(self, name, value)
        _refuse_unread_weight(self, name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if isinstance(module, nn.Module):
            _require_same_ops(self, name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        _refuse_unread_weight(self, name, param)
        super().register_parameter(name, param)

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        _refuse_unread_weight(self, name, tensor)
        super().register_buffer(name, tensor, persistent)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        # `prune.remove` deletes `weight`, then assigns to `weight_orig.data`. If the model shares
        # that parameter, every holder gets a new one first, so that the model is not pruned too.
        old = own_tensors(self).get(f"{name}_orig")
        if old is not None and (holders := self._exportkit_shared.get(id(old))):
            new = nn.Parameter(old.data, old.requires_grad)
            for holder in {self, *holders}:
                for key in (key for key, each in own_tensors(holder).items() if each is old):
                    setattr(holder, key, new)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_exportkit_shared", None)
        return state

    def _exportkit_convert(self, conversion: Conversion, recurse: bool) -> None:
        convert_weights_(self, conversion, recurse, *changed_kinds(weight_kinds(self), conversion))


@stored
class Layer(Holder):
    """Holds the weights of one submodule of the model."""

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        if not isinstance(hook, WEIGHT_HOOKS):
            self._exportkit_refuse_hook()
        return super().register_forward_pre_hook(hook, **options)

    def _exportkit_refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"the hook would never run, as {self._exportkit_path} only holds weights and its ops "
            "are part of one graph; put the hook on the model and export it again"
        )

    register_forward_hook = register_backward_hook = _exportkit_refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _exportkit_refuse_hook


def layer_at(root: Holder, path: str) -> Holder:
    """The holder with this qualified name, which is added if it is missing."""
    if not path:
        return root
    parent_path, _, name = path.rpartition(".")
    parent = layer_at(root, parent_path)
    if not hasattr(parent, name):
        nn.Module.add_module(parent, name, Layer(path, root._exportkit_records))
    return cast(Holder, parent.get_submodule(name))


class WeightReader:
    """Reads the current values of the weights with these qualified names, on every call.

    Each layer gets a number, so that it is looked up once however many weights it has. The root is
    number 0. A step is a layer, as its parent's number and its own name, and a place is a weight,
    as its layer's number and its own name.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._numbers = {"": 0}
        self._steps: list[tuple[int, str]] = []
        pairs = (name.rpartition(".") for name in names)
        self._places = [(self._number(path), key) for path, _, key in pairs]

    def _number(self, path: str) -> int:
        if path not in self._numbers:
            parent, _, name = path.rpartition(".")
            self._steps.append((self._number(parent), name))
            self._numbers[path] = len(self._steps)
        return self._numbers[path]

    def read(self, root: Holder) -> list[Any]:
        values = read_quickly(root, self._steps, self._places, Layer)
        return self._read_slowly(root) if values is None else values

    def _read_slowly(self, root: Holder) -> list[Any]:
        """Read the weights where a layer was pruned, parametrized or replaced."""
        owners: list[nn.Module] = [root]
        for number, name in self._steps:
            parent = owners[number]
            owner = self._attribute(owners, number, name)
            if isinstance(parent, Holder) and not isinstance(owner, Layer):
                _require_same_ops(parent, name, owner)  # It may have changed since it was set.
            for hook in hooks_of(owner):  # They are `WEIGHT_HOOKS`, which compute a weight.
                hook(owner, ())
            owners.append(owner)
        return [self._attribute(owners, number, key) for number, key in self._places]

    def _attribute(self, owners: Sequence[nn.Module], number: int, name: str) -> Any:
        try:
            return getattr(owners[number], name)
        except AttributeError as error:
            path = qualified_name(list(self._numbers)[number], name)
            raise UnsupportedError(
                f"the graph needs {path}, which is gone; set it again"
            ) from error


def weights_below(root: nn.Module) -> Iterator[torch.Tensor]:
    """The tensors at or below `root` that were parameters or buffers in the model."""
    for module in root.modules():
        constants = _constants_of(module)
        yield from (value for key, value in own_tensors(module).items() if key not in constants)


def weight_kinds(root: nn.Module) -> frozenset[TensorKind]:
    return frozenset((weight.device, weight.dtype) for weight in weights_below(root))


def convert_weights_(
    root: Holder, conversion: Conversion, recurse: bool, devices: Devices, dtypes: Dtypes
) -> None:
    """Replace the weights with converted ones. The old ones, which the model shares, stay."""
    if dtypes and (reason := root._exportkit_records[""]["fixed_dtype"]):
        raise UnsupportedError(
            f"the program cannot be cast to {next(iter(dtypes.values()))}, as {reason}; cast the "
            "model and export it again, or pass a contract with ignore=['dtype'] to cast the "
            "weights alone"
        )
    holders, others = _below(root) if recurse else ([root], [])
    places = [
        (holder, key, tensor)
        for holder in holders
        for key, tensor in own_tensors(holder).items()
        # A constant that the model kept on another device than its weights stays there.
        if key not in _constants_of(holder) or tensor.device in devices or tensor.dtype in dtypes
    ]
    new = converted_tensors([tensor for _, _, tensor in places], conversion)
    for module in others:
        convert_(module, conversion)
    for holder, key, tensor in places:
        holder_of(holder, key)[key] = new[id(tensor)]
        if key in _constants_of(holder) and new[id(tensor)] is not tensor:
            _keep_constant_(holder, key, tensor, new[id(tensor)])


def _keep_constant_(holder: Holder, key: str, old: torch.Tensor, new: torch.Tensor) -> None:
    """Carry the value of a constant through `to("meta")` and `to_empty`.

    A constant is not in the `state_dict`, so the user has no way to load its value again.
    """
    values = holder._exportkit_values = dict(holder._exportkit_values)
    value = values.pop(key, old)
    if new.is_meta:
        values[key] = value
    elif not value.is_meta and new.layout is torch.strided and not overlaps_itself(new):
        new.detach().copy_(value.detach())


def _constants_of(module: nn.Module) -> Sequence[str]:
    if not isinstance(module, Holder):
        return ()
    return module._exportkit_records[module._exportkit_path]["constants"]


def _below(root: Holder) -> tuple[list[Holder], list[nn.Module]]:
    """The holders at or below `root`, and the modules that the user has attached to them."""
    holders, others = [root], []
    for holder in holders:
        for child in holder.children():
            if isinstance(child, Layer):
                holders.append(child)
            else:
                others.append(child)
    return holders, others


def qualified_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _require_same_ops(parent: Holder, name: str, module: nn.Module) -> None:
    """Refuse to let `module` replace a layer of the model, unless only its weights differ."""
    path, records = qualified_name(parent._exportkit_path, name), parent._exportkit_records
    if path not in records:
        return
    if not isinstance(module, nn.Module):
        reason: str | None = f"{path} is not a module"
    elif isinstance(module, Layer):
        new = _subtree(module._exportkit_records, module._exportkit_path)
        reason = (
            None
            if new == _subtree(records, path)
            else f"{path} ran other ops than the new layer did"
        )
    else:
        reason = next(differences(module, path, records), None)
    if reason is not None:
        raise UnsupportedError(
            f"the graph would not compute what the new {path} does: {reason}. Replace it in the "
            "model and export that again, or load its weights with load_state_dict"
        )


def _refuse_unread_weight(holder: Holder, name: str, value: object) -> None:
    """Refuse a new weight that the model would use, but that the graph has no input for."""
    if isinstance(value, torch.Tensor):
        path = holder._exportkit_path
        if ran_without(holder._exportkit_records[path], name):
            raise UnsupportedError(
                f"the graph would not use {qualified_name(path, name)}, as the model had none at "
                "export; add it to the model and export that again"
            )


def _subtree(records: Records, path: str) -> dict[str, Any]:
    """The records of a layer and of those below it, by their paths from that layer."""
    below = (name for name in records if name == path or name.startswith(f"{path}."))
    return {name[len(path) :]: records[name] for name in below}
