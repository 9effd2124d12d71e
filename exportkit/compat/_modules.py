"""Exporting a method other than `forward`, and passing a module as an input."""

from __future__ import annotations

import inspect
import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from exportkit._text import full_name
from exportkit._torch.modules import own_tensors, share_children_, share_tensors_, with_tensors
from exportkit._torch.trees import registry
from exportkit._torch.trees.pytree import pytree


class _MethodModule(nn.Module):
    """A module whose `forward` is a method of another module, and whose state is that one's."""

    def __init__(self, method: Any) -> None:
        super().__init__()
        share_tensors_(method.__self__, self)
        share_children_(method.__self__, self)
        self.forward = method


def wrap_method(method: Callable[..., Any]) -> nn.Module:
    """A module that can be exported to get a program for one method, such as `model.encode`.

    Raises:
        AssertionError: `method` is not a bound method of a module.
    """
    if not (inspect.ismethod(method) and isinstance(method.__self__, nn.Module)):
        raise AssertionError(f"{method!r} is not a method of a module, such as model.encode")
    return _MethodModule(method)


def sync_state(*wrapped_method_modules: nn.Module) -> None:
    """Have the modules of several methods' programs use the first one's weights and buffers.

    Raises:
        AssertionError: An argument is not a module. Nothing was changed.
    """
    for module in wrapped_method_modules:
        if not isinstance(module, nn.Module):
            raise AssertionError(f"sync_state takes modules, but got a {type(module).__name__}")
    owners: dict[str, nn.Module] = {}
    for module in wrapped_method_modules:
        for path, submodule in module.named_modules(remove_duplicate=False):
            owner = owners.setdefault(path, submodule)
            _add_missing_tensors_(submodule, owner)
            share_tensors_(owner, submodule)


def _add_missing_tensors_(source: nn.Module, target: nn.Module) -> None:
    """A strict export leaves out some of the state that its method does not use."""
    for name, tensor in own_tensors(source).items():
        if hasattr(target, name):
            continue
        if isinstance(tensor, nn.Parameter):
            target.register_parameter(name, tensor)
        else:
            target.register_buffer(name, tensor, persistent=name in source.state_dict())


class _Template:
    """The module that was flattened, from which an unflattened one takes all but its tensors.

    All templates are equal, so that a program accepts any module with the same names of weights.
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        self.module = (lambda: None) if module is None else weakref.ref(module)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template)

    def __hash__(self) -> int:
        return hash(_Template)


def register_module_as_pytree_input_node(cls: type[nn.Module]) -> None:
    """Let instances of a module class be inputs. Their parameters and buffers are the leaves.

    Raises:
        AssertionError: `cls` is not a subclass of `nn.Module`.
    """
    if not issubclass(cls, nn.Module):
        raise AssertionError(f"{cls} is not a subclass of nn.Module")
    functions = registry.NodeFunctions(
        _flatten,
        _unflatten,
        child_names=lambda context: context[0],
        save=lambda context: json.dumps([context[0], None]),
        load=lambda saved: [json.loads(saved)[0], _Template()],
        key=pytree.MappingKey,
    )
    with registry.LOCK:
        registry.add_node(cls, functions, full_name(cls), aliases=())


def deregister_module_as_pytree_input_node(cls: type[nn.Module]) -> None:
    """Undo `register_module_as_pytree_input_node`.

    Raises:
        KeyError: The class is not registered.
    """
    with registry.LOCK:
        registry.remove_node(cls)


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _flatten(module: nn.Module) -> tuple[list[Any], Any]:
    tensors = _tensors_of(module)
    return list(tensors.values()), [list(tensors), _Template(module)]


def _unflatten(leaves: Iterable[Any], context: Any) -> nn.Module:
    names, template = context
    module: nn.Module | None = template.module()
    if module is None:
        raise RuntimeError("cannot rebuild a module input, as the one that was flattened is gone")
    old = _tensors_of(module)
    pairs = zip(names, leaves, strict=True)
    changed = {id(old[name]): new for name, new in pairs if new is not old[name]}
    return with_tensors(module, changed) if changed else module
