"""Deciding whether a new layer may replace one of a checked module's layers.

The graph never calls the new layer, and only reads its weights. That is right only if the new layer
would have run the same ops as the old one, which is judged from the old one's record. A *setting*
is a public attribute of a layer that is not a weight, such as `stride` or `eps`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from exportkit._graph.walk import flatten
from exportkit._runtime.records import Record, Records
from exportkit._text import full_name
from exportkit._torch.modules import WEIGHT_HOOKS, hooks_of, own_tensors

# Settings of torch's own layers that follow from the weights, or cannot change the result.
_SHOWN_BY_WEIGHTS = {
    *("in_features", "in1_features", "in2_features", "out_features", "in_channels", "out_channels"),
    *("num_features", "num_channels", "num_parameters", "num_embeddings", "embedding_dim", "init"),
    *("affine", "elementwise_affine", "track_running_stats", "bias", "kernel_size"),
    *("input_size", "hidden_size", "proj_size", "mode", "inplace", "return_indices", "norm_type"),
}
# Settings that have no effect unless the record shows an op that takes them as an argument.
_IDLE_UNLESS_PASSED = {"transposed", "output_padding", "momentum", "p"}
# Settings that make a layer run one more op: the default value, and the op that any other adds.
_ADDS_AN_OP = {"padding_mode": ("zeros", "pad"), "max_norm": (None, "renorm")}
# The function that a layer called, for each op that decomposing leaves in its place.
_DECOMPOSED = {
    "addmm": "linear",
    "mm": "linear",
    "convolution": "conv",
    "native_layer_norm": "layer_norm",
    "_native_batch_norm_legit_functional": "batch_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

_OPTIONAL_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_ATTENTION_BIASES = ("in_proj_bias", "bias_k", "bias_v")


def differences(layer: nn.Module, path: str, records: Records) -> Iterator[str]:
    """Each reason why the graph may not compute what `layer` does, if that is put at `path`."""
    cls = parametrize.type_before_parametrizations(layer)
    name = full_name(cls)
    record = records.get(path)
    if record is None:
        yield f"the model had no {path}"
        return
    if record["type"] not in (None, name):
        yield f"{path} was a {record['type']}, and is now a {name}"
    elif record["type"] is None and not _fits_without_a_type(cls, record):
        yield f"the graph does not show that {path} was a {name}"
    if not all(isinstance(hook, WEIGHT_HOOKS) for hook in hooks_of(layer)):
        yield f"{path} has a hook, which the graph would not call"
    yield from _weight_differences(layer, path, record)
    yield from _setting_differences(layer, path, record, _is_built_in(cls))
    if _depends_on_mode(layer) and layer.training != bool(record["training_op"]):
        mode = "eval" if layer.training else "train"
        yield f"{path} is not in the mode in which it was exported; call {mode}() on it"
    children = {name for name, _ in layer.named_modules(remove_duplicate=False) if name}
    children |= {other[len(path) + 1 :] for other in records if other.startswith(f"{path}.")}
    for child in sorted(name for name in children if "." not in name):
        if not isinstance(inner := getattr(layer, child, None), nn.Module):
            yield f"{path}.{child} is missing"
        elif child != "parametrizations" or f"{path}.{child}" in records:
            yield from differences(inner, f"{path}.{child}", records)


def ran_without(record: Record, name: str) -> bool:
    """Whether a layer's op could have taken a weight of this name, such as `bias`, but got none."""
    if name in record["weights"]:
        return False
    # Decomposing turns a `linear` without a bias into an `mm`, which has no such argument.
    is_linear_bias = name == "bias" and "linear" in record["functions"]
    is_attention_bias = name in _ATTENTION_BIASES and "in_proj_weight" in record["weights"]
    was_none = name in _OPTIONAL_WEIGHTS and [None] in record["settings"].get(name, ())
    return is_linear_bias or is_attention_bias or was_none


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.")


def _fits_without_a_type(cls: type, record: Record) -> bool:
    """Whether a layer whose class was not recorded can be taken to have had this class.

    A container such as `ModuleList` is never called, so it has no recorded class. Nor does a layer
    in a branch, but torch names its layers after the function they call: `Conv2d` calls `conv2d`.
    """
    if cls in _CONTAINERS:
        return True
    called = (_DECOMPOSED.get(name, name).replace("_", "") for name in record["functions"])
    return _is_built_in(cls) and any(cls.__name__.lower().startswith(name) for name in called)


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
    layer: nn.Module, path: str, record: Record, is_built_in: bool
) -> Iterator[str]:
    for name, value in vars(layer).items():
        if name.startswith("_") or name == "training" or name in record["weights"]:
            continue
        if not (is_built_in and _is_recorded(name, value, record)):
            yield f"the graph does not show that {path}.{name} was {value!r:.80}"


def _is_recorded(name: str, value: Any, record: Record) -> bool:
    """Whether the record shows that the old layer had this setting, or that it cannot matter."""
    if name in _ADDS_AN_OP:
        default, op = _ADDS_AN_OP[name]
        return bool(value == default) and not any(op in each for each in record["functions"])
    if name in record["settings"] and name != "bias":
        wanted = [-1] if name == "padding_idx" and value is None else flatten(value)
        # A size that is the same for every axis may be given once.
        return all(
            seen == wanted or len({*seen, *wanted}) == 1 for seen in record["settings"][name]
        )
    if name in ("kernel_size", "mode") and not record["weights"]:  # As in a pooling layer.
        return False
    return name in _IDLE_UNLESS_PASSED or name in _SHOWN_BY_WEIGHTS


def _depends_on_mode(layer: nn.Module) -> bool:
    """Whether the layer itself computes something else after `eval()` than after `train()`."""
    if "Dropout" in type(layer).__name__:
        return bool(getattr(layer, "p", True))
    rate = getattr(layer, "dropout", None)
    has_statistics = bool(getattr(layer, "track_running_stats", False))
    return has_statistics or isinstance(layer, nn.RReLU) or (isinstance(rate, float) and rate > 0)
