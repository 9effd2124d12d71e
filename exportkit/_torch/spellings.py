"""The names that torch writes into guards, archives and generated code.

This module does not import torch, so the reader of archives can use it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

ASSERT_SCALAR_NAME = "aten._assert_scalar.default"
NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
"""The module in the stack of a node that torch added after the trace, such as a `sym_size`."""

READS_NO_DATA = ("aten.sym_size.int", "aten.sym_stride.int", "aten._assert_tensor_metadata.default")
"""The ops that take a tensor and see none of its values."""

VIEW_OR_COPY = {
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")
}
"""ATen ops that give a view for some strides, and a copy or an error for others."""

BY_ADDRESS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}

OPEN_END = 2**63 - 1
"""The end that torch records for a slice such as `x[1:]`."""

DTYPE_COMPLAINT = r"(?i)dtype|scalar ?type|(input|result|weight|bias) type|not implemented for '"
"""Matches the messages with which torch's kernels refuse a dtype."""

UNREGISTERED_CLASS = r"Deserializing (\S+) in pytree .*is not registered"
"""Matches the error of loading a program that names an unknown class, which torch 2.15 reworded."""

CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

DROPOUTS = {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"}

UPDATES_STATISTICS = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "instance_norm": "use_input_stats",
    "batch_norm_update_stats": "",
    "batch_norm_gather_stats": "",
    "batch_norm_gather_stats_with_counts": "",
}
"""ATen ops that update running statistics, though their schemas do not say so. Each has the name of
the argument that turns the update on, or "" if it always happens."""

ONE_HOT_MESSAGE = "one_hot:"
"""How the assertions start that decomposing `one_hot` leaves."""

GUARD_MODULE = "_guards_fn"
"""The submodule with which `program.module()` checks its inputs."""

IN_SPEC, OUT_SPEC = "_in_spec", "_out_spec"
"""The attributes in which a graph module keeps the structures of its arguments and its result."""

MODULE_ATTRIBUTES = {"range_constraints", "validate_inputs", GUARD_MODULE, IN_SPEC, OUT_SPEC}
"""The attributes that `program.module()` sets, in addition to those of any graph module."""

UNRESERVED_NAMES = {"self", "math", "operator"}
"""Names that a graph's generated code uses, but that fx still lets a node take."""

MODULE_GLOBALS = {"self", "torch", "pytree", "fx_pytree", "getattr"}
"""Names that the code of `program.module()` uses, in addition to those of the graph's code."""

OPERAND_GLOBALS = {"device", "inf", "nan", "math", "operator"}
"""Names that a graph's code uses only if it has certain ops or arguments."""

FLAT_INPUTS = "flat_args"
"""The guards of a strict export name the graph's third user input `L['flat_args'][2]`."""

MEMORY_STEPS = ("_base", "stride", "storage_offset")
"""The attributes and methods by which a guard asks how an example lay in memory."""

DENSITY_TESTS = ("eval_is_non_overlapping_and_dense", "IsNonOverlappingAndDenseIndicator")
"""The functions by which a guard asks whether an example had gaps."""


def argument_readings(
    steps: Sequence[Hashable], positional: Sequence[str]
) -> Iterator[tuple[str, int]]:
    """Each argument that a path in a guard may start at, with the number of steps that name it.

    torch has several ways to name an argument, and a path does not say which it uses. The likeliest
    comes first. The caller passes over the names that the program does not have.

    Args:
        steps: The keys after `L`, such as `["args", 0, 1]` for `L['args'][0][1]`.
        positional: The names of the positional arguments.
    """
    match steps:
        case [str(name), *_]:
            yield name, 1
    match steps:
        case [str(name), int(index), *_]:  # A member of `*args`.
            yield f"{name}_{index}", 2
    match steps:
        case ["args", 0, int(index), *_] if 0 <= index < len(positional):  # In `(args, kwargs)`.
            yield positional[index], 3
        case ["args", 1, str(name), *_]:
            yield name, 3
        case [str(), str(name), *_]:  # A member of `**kwargs`.
            yield name, 2
