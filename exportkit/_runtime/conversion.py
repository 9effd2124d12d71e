"""Applying a conversion to a checked module's weights, contract and graph.

A *conversion* is the function that `to`, `half` or a similar method applies to each tensor.
`nn.Module` applies it to parameters in place. A checked module shares its parameters with the
model, so the functions here make new objects instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from exportkit._contract import spec
from exportkit._contract.check.tensors import torch_value
from exportkit._graph.direct import direct_module
from exportkit._graph.walk import graph_modules
from exportkit._text import torch_name
from exportkit._torch.modules import Conversion, own_tensors
from exportkit._torch.operators import higher_order_name
from exportkit._torch.storage import storage_key
from exportkit._torch.transforms import is_type_assertion

TensorKind: TypeAlias = tuple[torch.device, torch.dtype]
Devices: TypeAlias = Mapping[torch.device, torch.device]
"""The new device for each device that a conversion changes. `Dtypes` is the same for dtypes."""
Dtypes: TypeAlias = Mapping[torch.dtype, torch.dtype]


def changed_kinds(kinds: Iterable[TensorKind], conversion: Conversion) -> tuple[Devices, Dtypes]:
    """The devices and dtypes that a conversion changes, found by trying it on empty tensors."""
    devices, dtypes = {}, {}
    for device, dtype in kinds:
        try:
            result = conversion(torch.empty(0, device=device, dtype=dtype))
        except NotImplementedError:  # Nothing can be copied from the meta device.
            result = conversion(torch.empty(0, device="cpu", dtype=dtype))
        if result.device != device:
            devices[device] = result.device
        if result.dtype != dtype:
            dtypes[dtype] = result.dtype
    return devices, dtypes


def tied_views(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Each group of two or more distinct tensors that share one storage."""
    groups: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_quantized:
            groups[storage_key(tensor)][id(tensor)] = tensor
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def converted_tensors(
    tensors: list[torch.Tensor], conversion: Conversion
) -> dict[int, torch.Tensor]:
    """The converted form of each tensor, by the tensor's `id`. The old tensors do not change.

    Views of one storage become views of one converted storage, so they still see each other's
    writes.
    """
    data: dict[int, torch.Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for first, *others in tied_views(tensors):
            whole = first.detach().new_empty(0).set_(first.untyped_storage())
            if (
                all(t.dtype == first.dtype for t in others)
                and (new := conversion(whole)) is not whole
            ):
                for view in (first, *others):
                    placed = new.as_strided(view.shape, view.stride(), view.storage_offset())
                    data[id(view)] = placed.detach()
        results = {}
        for key, old in {id(tensor): tensor for tensor in tensors}.items():
            new = data[key] if key in data else conversion(old)
            if new is not old and isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
                new.grad = None if old.grad is None else conversion(old.grad)
            results[key] = new
    return results


def converted_spec(inputs: spec.Spec, devices: Devices, dtypes: Dtypes) -> spec.Spec:
    """A spec whose tensors have the new devices and dtypes."""

    def convert(leaf: spec.Leaf) -> spec.Leaf:
        if not isinstance(leaf, spec.TensorLeaf):
            return leaf
        device, dtype = kind_of(leaf)
        name = torch_name(dtypes.get(dtype, dtype))
        return replace(leaf, device=str(devices.get(device, device)), dtype=name)

    # A cast does not reach every output: dividing two integers still gives float32.
    outputs = None if dtypes else spec.map_outputs(inputs.outputs, convert)
    return replace(inputs, arguments=spec.map_leaves(inputs.arguments, convert), outputs=outputs)


def kind_of(leaf: spec.TensorLeaf) -> TensorKind:
    return torch_value("device", leaf.device), torch_value("dtype", leaf.dtype)


def moved_graph(module: GraphModule, devices: Devices) -> GraphModule:
    """A copy of a runner's graph module that names the new devices in place of the old ones."""
    types = {old.type: new.type for old, new in devices.items()}

    def move(value: object) -> object:
        if not isinstance(value, torch.device):
            return value
        # A graph may say `cuda` for the current device, and `cpu:0` for the CPU.
        same_type = (new for old, new in devices.items() if old.type == value.type)
        is_exact = value.index is not None and value.type not in ("cpu", "meta")
        return devices.get(value, value) if is_exact else next(same_type, value)

    def adjust(node: Node, copies: Mapping[Node, Node]) -> None:
        copy = copies[node]
        copy.meta = dict(node.meta)
        kwargs = dict(copy.kwargs)
        # torch's `move_to_device_pass` writes devices as strings.
        if isinstance(name := kwargs.get("device"), str):
            kwargs["device"] = torch.device(name)
        args = list(copy.args)
        if copy.target is torch.ops.aten.to.device and isinstance(args[1], str):
            args[1] = torch.device(args[1])
        # Autocast may give other dtypes on the new device, so the assertion is left empty.
        if is_type_assertion(copy):
            args, kwargs = args[:1], {}
        if higher_order_name(copy.target) == "wrap_with_autocast":
            target = types.get(str(args[0]), str(args[0]))
            args[0] = target if torch.amp.is_autocast_available(target) else args[0]
        copy.args, copy.kwargs = map_aggregate((tuple(args), kwargs), move)  # type: ignore

    result = direct_module(module, None, adjust)
    for owner in graph_modules(result):
        for name, tensor in own_tensors(owner).items():
            if tensor.device in devices and not isinstance(tensor, nn.Parameter):
                setattr(owner, name, tensor.to(devices[tensor.device]))
    return result
