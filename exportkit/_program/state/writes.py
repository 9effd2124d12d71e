"""Recording and comparing the side effects of a call, for `verify` and `draft_export`.

A model and its program must agree in more than their results. `Arguments` finds what a call did to
the values that it was given, and `ModelState` finds what it wrote to the tensors of the model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from exportkit._graph.walk import find_attribute
from exportkit._program.state.lookup import named_state
from exportkit._tensors.compare import (
    EXACT,
    Difference,
    Tolerance,
    children_by_step,
    compare,
    leaves_by_path,
)
from exportkit._tensors.restore import reachable
from exportkit._torch.storage import storage_key, storages_of, view_key, write_count

_LITERALS = (bool, int, float, complex, str, bytes, type(None))


class Arguments:
    """Watches the arguments of one call. Make it before the call, and call `after` once it returns.

    A program can write to a tensor that it is given. Its model can also assign to a field, append
    to a list or delete a key, and the program would not repeat that.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._each = {name: leaves_by_path(value, name) for name, value in arguments.items()}
        self._given = {path: leaf for tree in self._each.values() for path, leaf in tree.items()}

    def after(self, result: Any = None) -> ArgumentsAfter:
        """The arguments as the call has left them.

        A container that the call returns, such as a cache, counts as it was given. The caller gets
        its new contents with the result.
        """
        returned = {id(each) for each in _containers(result)}
        now: dict[str, Any] = {}
        for name, value in self._arguments.items():
            now |= self._each[name] if id(value) in returned else leaves_by_path(value, name)
        replaced = {path for path, leaf in now.items() if self._given.get(path, leaf) is not leaf}
        return ArgumentsAfter(_comparable(self._given), _comparable(now), replaced)


def _containers(value: Any) -> Iterator[Any]:
    children = None if isinstance(value, torch.Tensor) else children_by_step(value)
    if children is not None:
        yield value
        for child in children.values():
            yield from _containers(child)


@dataclass(frozen=True)
class ArgumentsAfter:
    """The arguments as a call left them.

    Attributes:
        given: The leaves that were passed, by path.
        now: The leaves that the arguments hold now.
        replaced: The paths at which the call put another object in place of the one passed.
    """

    given: dict[str, Any]
    now: dict[str, Any]
    replaced: set[str]

    def differences(self, expected: ArgumentsAfter, tolerance: Tolerance) -> Iterator[Difference]:
        """How the arguments after the program's call differ from those after the model's."""
        for path in {**expected.now, **self.now}:
            if path not in self.now or path not in expected.now:
                verb = "added" if path in expected.now else "removed"
                yield Difference(path, None, f"is {verb} by the model, but not by the program")
                continue
            found = compare(self.now[path], expected.now[path], tolerance, path=path)
            if path in expected.replaced:
                found = found or compare(self.given[path], expected.given[path], tolerance)
                message = "is replaced by the model, but not by the program"
                found = [Difference(path, each.error, message) for each in found]
            yield from found


def _comparable(leaves: dict[str, Any]) -> dict[str, Any]:
    """Replace each custom object by its class, since every run gets its own copy of the object."""
    return {
        path: leaf if isinstance(leaf, (torch.Tensor, *_LITERALS)) else type(leaf)
        for path, leaf in leaves.items()
    }


class ModelState:
    """A snapshot of a model's tensors, for finding those that a call writes.

    Comparing all the weights takes longer than many calls do. So a parameter is compared only when
    it is suspect: its version counter or its memory has changed, or `scan` has found a write to it.
    Other tensors are always suspect. The copies of the parameters are kept on the CPU.

    Attributes:
        mutated: The tensors that the program may write, by name.
        shared: The names in `mutated` under which the model has a tensor of that shape and dtype.
    """

    def __init__(self, model: nn.Module, program: ExportedProgram | None) -> None:
        state = {} if program is None else named_state(program)
        self.mutated = {
            name: each.value
            for name, each in state.items()
            if each.mutated and isinstance(each.value, torch.Tensor)
        }
        self.shared = [
            name for name, x in self.mutated.items() if _has_type_of(find_attribute(model, name), x)
        ]
        self._model = model
        self._registered = {name for name, _ in _registered(model)}
        watched = {name: x for name, x in _named_tensors(model).items() if _is_plain(x)}
        distinct = {id(x): x for x in watched.values()}
        saved = {key: _SavedTensor(x) for key, x in distinct.items()}
        self._saved = {name: saved[id(x)] for name, x in watched.items()}

    def scan(self) -> bool:
        """Compare every parameter, and say whether one was written without becoming suspect.

        A write through `.data` or NumPy does that, because it leaves the version counter as it was.
        """
        found = [s for s in self._saved.values() if not s.is_suspect() and not s.holds(s.tensor)]
        for saved in found:
            saved.suspect = True
        return bool(found)

    def written(self) -> dict[str, Any]:
        """A copy of each tensor that the model has changed or that the program may write."""
        values = {name: find_attribute(self._model, name) for name in self.shared}
        for name, saved in self._saved.items():
            now = find_attribute(self._model, name) if name in self._registered else saved.tensor
            if (now is not saved.tensor or saved.is_suspect()) and not saved.holds(now):
                values.setdefault(name, now)
        return _copies(values)

    def written_by(self, module: nn.Module) -> dict[str, Any]:
        """A copy of each tensor that the program may write, from a module that runs it."""
        return _copies({name: find_attribute(module, name) for name in self.mutated})

    def put_back_parameters(self) -> None:
        """Give each suspect parameter the value that it has in the snapshot."""
        for saved in self._saved.values():
            if isinstance(saved.tensor, nn.Parameter) and saved.is_suspect():
                saved.put_back()

    def differences(
        self, actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance
    ) -> Iterator[Difference]:
        """How the program's writes, from `written_by`, differ from the model's, from `written`."""
        tied = {self._saved[name].memory for name in self.shared if name in self._saved}
        renamed = [value for name, value in actual.items() if name not in expected]
        for name, value in expected.items():
            if name in actual:
                yield from compare(actual[name], value, tolerance, path=f"self.{name}")
                continue
            # The program may make the same write under a tied name, or one that torch made up.
            saved = self._saved[name]
            if saved.memory not in tied and all(compare(x, value, tolerance) for x in renamed):
                found = compare(saved.value.to(saved.data.device), value, EXACT)
                message = "is written by the model, but not by the program"
                yield Difference(f"self.{name}", found[0].error if found else 0, message)


class _SavedTensor:
    """A tensor of the model, and the value that it had."""

    def __init__(self, tensor: torch.Tensor) -> None:
        is_parameter = isinstance(tensor, nn.Parameter)
        self.tensor = tensor
        self.data = tensor.data
        self.memory = storage_key(tensor)
        self.value = self.data.to("cpu" if is_parameter else tensor.device, copy=True)
        self.suspect = not is_parameter
        self._version_and_view = write_count(tensor), view_key(tensor)

    def is_suspect(self) -> bool:
        now = write_count(self.tensor), view_key(self.tensor)
        return self.suspect or now != self._version_and_view

    def holds(self, other: Any) -> bool:
        """Whether `other` has this value, bit for bit."""
        if not (_is_plain(other) and _has_type_of(other, self.value)):
            return False
        return torch.equal(_bits(other).to(self.value.device), _bits(self.value))

    def put_back(self) -> None:
        self.suspect = True
        self.tensor.data = self.data
        if not self.holds(self.data):
            self.data.copy_(self.value)


def _registered(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, other attributes, and the tensors inside any of these."""
    attributes: dict[str, Any] = dict(_registered(model))
    children = {id(module) for module in model.modules()}
    for prefix, module in model.named_modules():
        attributes |= {f"{prefix}.{key}".lstrip("."): x for key, x in vars(module).items()}
    named = {name: x for name, x in attributes.items() if isinstance(x, torch.Tensor)}
    seen = children | set(map(id, named.values()))
    for name, value in attributes.items():
        holder = vars(value) if isinstance(value, torch.Tensor) else value
        inside = [x for x in reachable(holder, seen) if isinstance(x, torch.Tensor)]
        named |= {f"{name} (tensor {index})": x for index, x in enumerate(reversed(inside))}
    return named


def _is_plain(value: object) -> bool:
    """Whether this is a dense tensor with data. Subclasses are watched through their attributes."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return not (value.is_quantized or value.is_nested) and bool(storages_of(value))


def _has_type_of(value: object, other: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return (value.shape, value.dtype) == (other.shape, other.dtype)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor. Unlike its values, they are equal to themselves even for NaN."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _copies(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.detach().clone() if isinstance(value, torch.Tensor) else value
        for name, value in values.items()
    }
