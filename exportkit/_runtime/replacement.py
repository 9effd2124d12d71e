"""Whether a new layer computes what the graph does, once the graph is given its weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from exportkit._graph.walk import flatten
from exportkit._runtime.records import Record, Records
from exportkit._torch.modules import WEIGHT_HOOKS, hooks_of, own_tensors

# The settings of torch's own layers that the weights show, or that cannot change the result.
_SHOWN_BY_WEIGHTS = {
    *("in_features", "in1_features", "in2_features", "out_features", "in_channels", "out_channels"),
    *("num_features", "num_channels", "num_parameters", "num_embeddings", "embedding_dim", "init"),
    *("affine", "elementwise_affine", "track_running_stats", "bias", "kernel_size"),
    *("input_size", "hidden_size", "proj_size", "mode", "inplace", "return_indices", "norm_type"),
}
# Those that matter only if one of the ops takes them.
_IDLE_UNLESS_PASSED = {"transposed", "output_padding", "momentum", "p"}
# Those that add an op when they do not have this value.
_ADDS_AN_OP = {"padding_mode": ("zeros", "pad"), "max_norm": (None, "renorm")}
_DECOMPOSED = {
    "addmm": "linear",
    "mm": "linear",
    "convolution": "conv",
    "native_layer_norm": "layer_norm",
    "_native_batch_norm_legit_functional": "batch_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def differences(layer: nn.Module, path: str, records: Records) -> Iterator[str]:
    """Each reason why the graph may not compute what `layer` does, if that is put at `path`."""
    cls = parametrize.type_before_parametrizations(layer)
    name = f"{cls.__module__}.{cls.__qualname__}"
    record = records.get(path)
    if record is None:
        yield f"the model had no {path}"
        return
    if record["type"] not in (None, name):
        yield f"{path} was a {record['type']}, and is now a {name}"
    elif record["type"] is None and not _fits_without_a_type(layer, cls, record):
        yield f"the graph does not show that {path} was a {name}"
    if not all(isinstance(hook, WEIGHT_HOOKS) for hook in hooks_of(layer)):
        yield f"{path} has a hook, which the graph would not call"
    yield from _weight_differences(layer, path, record)
    yield from _setting_differences(layer, path, record, _is_torchs(cls))
    if _has_modes(layer) and layer.training != bool(record["training_op"]):
        mode = "eval" if layer.training else "train"
        yield f"{path} is not in the mode in which it was exported; call {mode}() on it"
    children = {name for name, _ in layer.named_modules(remove_duplicate=False) if name}
    children |= {other[len(path) + 1 :] for other in records if other.startswith(f"{path}.")}
    for child in sorted(name for name in children if "." not in name):
        if not isinstance(inner := getattr(layer, child, None), nn.Module):
            yield f"{path}.{child} is missing"
        elif child != "parametrizations" or f"{path}.{child}" in records:
            yield from differences(inner, f"{path}.{child}", records)


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.")


def _fits_without_a_type(layer: nn.Module, cls: type, record: Record) -> bool:
    """A layer that never ran, or one in a branch or block that is known by the op it called."""
    if cls in _CONTAINERS:
        return True
    called = (_DECOMPOSED.get(name, name).replace("_", "") for name in record["functions"])
    return _is_torchs(cls) and any(cls.__name__.lower().startswith(name) for name in called)


def _weight_differences(layer: nn.Module, path: str, record: Record) -> Iterator[str]:
    for key, shape in record["weights"].items():
        value: Any = getattr(layer, key, None)
        if value is None:
            yield f"{path}.{key} is missing"
        elif key in record["constants"] and isinstance(value, nn.Parameter):
            yield f"{path}.{key} is frozen, and other layers may have been folded into it"
        elif shape is not None and getattr(value, "shape", None) != shape:
            yield f"{path}.{key} does not have the shape {list(shape)}"
    computed = bool(hooks_of(layer))  # Pruning keeps `weight` as `weight_orig` and `weight_mask`.
    for key in own_tensors(layer):
        source = key.rpartition("_")[0] if computed else key
        if key not in record["weights"] and source not in record["weights"]:
            yield f"the graph has no use for {path}.{key}"


def _setting_differences(
    layer: nn.Module, path: str, record: Record, is_torchs: bool
) -> Iterator[str]:
    for name, value in vars(layer).items():
        if name.startswith("_") or name == "training" or name in record["weights"]:
            continue
        if not (is_torchs and _is_recorded(name, value, record)):
            yield f"the graph does not show that {path}.{name} was {value!r:.80}"


def _is_recorded(name: str, value: Any, record: Record) -> bool:
    if name in _ADDS_AN_OP:
        default, op = _ADDS_AN_OP[name]
        return bool(value == default) and not any(op in each for each in record["functions"])
    if name in record["settings"] and name != "bias":
        wanted = [-1] if name == "padding_idx" and value is None else flatten(value)
        # A size that is the same for every axis may be given once.
        return all(
            seen == wanted or len({*seen, *wanted}) == 1 for seen in record["settings"][name]
        )
    return name in _IDLE_UNLESS_PASSED or (
        name in _SHOWN_BY_WEIGHTS and _weights_show(name, record)
    )


def _weights_show(name: str, record: Record) -> bool:
    return name not in ("kernel_size", "mode") or bool(record["weights"])


def _has_modes(layer: nn.Module) -> bool:
    if "Dropout" in type(layer).__name__:
        return bool(getattr(layer, "p", True))
    rate = getattr(layer, "dropout", None)
    has_statistics = bool(getattr(layer, "track_running_stats", False))
    return has_statistics or isinstance(layer, nn.RReLU) or (isinstance(rate, float) and rate > 0)
