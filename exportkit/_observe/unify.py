"""Making one example and one set of shapes from the calls that were seen, or saying why not."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import Signature
from typing import Any, NoReturn

import torch
from torch.export import Dim

from exportkit._errors import InputError
from exportkit._export.constants import is_default
from exportkit._observe.infer import Column, Place, infer
from exportkit._observe.record import SeenCall
from exportkit._tensors.compare import children_by_step, leaves_by_path
from exportkit._text import type_of
from exportkit._torch.trees import nodes
from exportkit._torch.trees.pytree import pytree


class UnifiedCalls:
    """Making it raises `InputError` if the calls cannot be those of one program.

    Attributes:
        calls: The calls.
        example: The call to export, which has every tensor that any call has.
        extra: Arguments that it leaves at their defaults, but that other calls spell out.
        short: For each argument, the calls that give it without some of its tensors.
        masks: The names in `short` that are tensors of integers or booleans.
    """

    def __init__(self, calls: Sequence[SeenCall], signature: Signature) -> None:
        self.calls, self._signature = calls, signature
        self.example = max(calls, key=_fullness)
        self.extra: dict[str, Any] = {}
        self.short: dict[str, list[SeenCall]] = {}
        for call in calls:
            for name in {**self.example.arguments, **call.arguments}:
                self._compare(name, call)
        self.masks = {name for name in self.short if _is_mask(self.example.arguments[name])}
        self._found = infer(self._columns(), self.masks)
        for (path, axis), formula in self._found.formulas.items():
            if formula is None and axis is not None:
                self._refuse_lack(path, f"its axis {axis} follows from no other input")

    def _compare(self, name: str, call: SeenCall) -> None:
        example = self.example
        if name not in example.arguments:
            if not is_default(self._signature, name, call.arguments[name]):
                refuse(call, example, f"the first has the argument {name}, and the second has not")
            self.extra[name] = call.arguments[name]
            return
        wanted = leaves_by_path(example.arguments[name], name)
        given = leaves_by_path(call.arguments[name], name) if name in call.arguments else {}
        if any(_is_lacking(given.get(path), leaf) for path, leaf in wanted.items()):
            self.short.setdefault(name, []).append(call)
        elif name not in call.arguments:
            if not is_default(self._signature, name, example.arguments[name]):
                refuse(example, call, f"the first has the argument {name}, and the second has not")
        else:
            for path in {**wanted, **given}:
                if _kind(given, path) != _kind(wanted, path):
                    first, second = _shown(call, path), _shown(example, path)
                    refuse(call, example, f"{path} is {first} in one and {second} in the other")
        for path, device in call.devices.items():
            if path in wanted and example.devices.get(path, device) != device:
                refuse(call, example, f"{path} is on {device} and on {example.devices[path]}")

    def _columns(self) -> dict[Place, Column]:
        columns: dict[Place, Column] = {}
        for path, leaf in self.example.leaves.items():
            values = [call.leaves.get(path) for call in self.calls]
            if isinstance(leaf, torch.Tensor):
                shapes = [None if _is_lacking(x, leaf) else getattr(x, "shape", ()) for x in values]
                for axis in range(leaf.dim()):
                    sizes = (x[axis] if x and len(x) == leaf.dim() else None for x in shapes)
                    columns[path, axis] = tuple(sizes)
            elif type(leaf) is int:
                columns[path, None] = tuple(x if type(x) is int else None for x in values)
        return columns

    def _refuse_lack(self, path: str, reason: str) -> NoReturn:
        lacking = next(call for call in self.calls if not torch.is_tensor(call.leaves.get(path)))
        refuse(lacking, self.example, f"the first lacks {path}, and {reason}")

    @property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        """The value of each dim in each call."""
        return self._found.dims

    @property
    def dims(self) -> dict[str, tuple[int, None]]:
        return {name: (min(1, *sizes), None) for name, sizes in self._found.dims.items()}

    def shapes_of(self, name: str) -> Any:
        """The part of `dynamic_shapes` for one argument, or None if nothing in it varies."""
        return self._shapes(self.example.arguments[name], name)

    def _shapes(self, value: Any, path: str) -> Any:
        formulas = self._found.formulas
        if isinstance(value, torch.Tensor):
            axes = [formulas.get((path, axis)) or "_" for axis in range(value.dim())]
            return None if set(axes) <= {"_"} else " ".join(axes)
        if pytree.tree_is_leaf(value):
            return formulas[path, None] or Dim.DYNAMIC if (path, None) in formulas else None
        steps = {id(child): step for step, child in (children_by_step(value) or {}).items()}
        parts, has_tensors = {}, []
        for index, (key, child) in enumerate(nodes.keyed_children(value)):
            step = str(key) if str(key) in steps.values() else steps[id(child)]
            parts[nodes.label_of(key, index)] = part = self._shapes(child, path + step)
            if pytree.tree_any_only(torch.Tensor, lambda _: True, child):
                has_tensors.append(part)
        dynamic = {label: part for label, part in parts.items() if part is not None}
        if not dynamic:
            return None
        first = next(iter(dynamic.values()))
        if isinstance(first, str) and has_tensors == [first] * len(dynamic):
            return first
        return list(parts.values()) if type(value) in (tuple, list) else dynamic


def refuse(first: SeenCall, second: SeenCall, difference: str) -> NoReturn:
    raise InputError(
        f"calls {first.number} and {second.number} cannot be one program: {difference}; observe "
        "and export each kind of call by itself"
    )


def _fullness(call: SeenCall) -> tuple[int, bool, int]:
    """Prefer the call with the most tensors, then one with values, then the fewest sizes of 1."""
    tensors = [x for x in call.leaves.values() if isinstance(x, torch.Tensor) and x.shape != (0,)]
    return len(tensors), call.has_values, sum(size > 1 for x in tensors for size in x.shape)


def _is_lacking(given: Any, wanted: Any) -> bool:
    """Whether a call has nothing, or `torch.tensor([])`, where the example has a tensor."""
    if not isinstance(wanted, torch.Tensor):
        return False
    return given is None or (torch.is_tensor(given) and given.shape == (0,) and wanted.dim() != 1)


def _is_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _kind(leaves: dict[str, Any], path: str) -> object:
    """What must be the same in all calls. The value of an int may vary."""
    leaf = leaves.get(path, ...)
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.layout, leaf.dim()
    return int if type(leaf) is int else repr(leaf)


def _shown(call: SeenCall, path: str) -> str:
    leaf = call.leaves.get(path, ...)
    return "missing" if leaf is ... else type_of(leaf) if torch.is_tensor(leaf) else repr(leaf)
