"""What ATen's ops do with the elements of their operands, by name.

An archive has no schemas, so these tables stand in for them. An in-place op, or the `_copy` form of
a view, goes by the name of its plain form. An op that is in no table may give any values, and may
return a view of any operand.
"""

from __future__ import annotations

from functools import lru_cache

from exportkit._torch.higher_order import WRITE_NO_OPERAND

INTEGERS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
"""The least and the greatest value of each integer dtype."""

CASTS = {
    *("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "lift_fresh"),
    *("item", "_local_scalar_dense"),
}
"""Every element stays in its place, and may be converted to another dtype."""

RESHAPES = {
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "unflatten"),
    *("squeeze", "unsqueeze"),
}
EXPANDS = {"expand", "expand_as", "broadcast_to"}
REORDERS = {
    *("permute", "transpose", "t", "swapaxes", "swapdims", "numpy_T", "mT", "movedim", "moveaxis"),
    *("repeat", "tile", "flip", "roll"),
}
REARRANGES = CASTS | RESHAPES | EXPANDS | REORDERS
"""Unless the result is empty, it has every element of `self` and no other."""

SLICES = {"slice", "select", "narrow", "unbind", "split", "split_with_sizes", "chunk"}
"""Each result is a stretch of `self` along the axis `dim`."""

PICKS = {
    *("index", "index_select", "gather", "take", "take_along_dim", "masked_select", "diagonal"),
    *("unfold", "tensor_split", "amax", "amin", "max", "min", "sort", "topk", "cummax", "cummin"),
    *("_unique2", "unique_consecutive", "repeat_interleave"),
}
"""Every element of the first result is one of `self`."""

JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
"""The result has every element of each of the `tensors`."""

MIXES = {
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), ("src",)),
    **dict.fromkeys(("index_copy", "masked_scatter"), ("source",)),
    **dict.fromkeys(("index_fill", "constant_pad_nd", "pad"), ("value",)),
    **dict.fromkeys(("tril", "triu"), ()),
    "index_put": ("values",),
    "scatter": ("src", "value"),
}
"""Every element of the result is one of `self` or of this argument. If there is none, it is 0."""

FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
    "fill": "value",
    "copy": "src",
}
"""The result is filled with this number, or with this argument."""

COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "neg", "abs", "sign", "div", "floor_divide", "remainder"),
    *("fmod", "bitwise_and", "clamp", "clamp_min", "clamp_max", "relu", "minimum", "maximum"),
    *("floor", "ceil", "round", "trunc", "sqrt", "log", "log2", "where", "masked_fill"),
}
"""Each element of the result comes from the elements at its place in the broadcast operands."""

POSITIONS = {
    **dict.fromkeys(("argmax", "argmin", "argsort", "multinomial"), 0),
    **dict.fromkeys(("max", "min", "sort", "topk", "cummax", "cummin"), 1),
}
"""This result holds positions along an axis of `self`."""

NEW_MEMORY = {
    *(ARITHMETIC | COMPARISONS | JOINS | MIXES.keys() | FILLS.keys() | POSITIONS.keys()),
    *("clone", "_to_copy", "repeat", "flip", "roll", "cumsum", "sum", "embedding"),
    *("index", "index_select", "gather", "take", "empty_like", "new_empty"),
}
"""The result shares memory with no operand."""

SYNONYMS = {
    "clip": "clamp",
    "__and__": "bitwise_and",
    "true_divide": "div",
    "absolute": "abs",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "max.other": "maximum",
    "min.other": "minimum",
    "view.dtype": "reinterpret",
    "view_copy.dtype": "reinterpret",
    "where.default": "nonzero_numpy",
    "repeat_interleave.Tensor": "positions_to_repeat",
}
"""The name under which the tables know an op, or one overload of it."""

ON_NUMBERS = {
    **{f"_operator.{name}": name for name in ("add", "sub", "mul", "neg")},
    "_operator.floordiv": "floor_divide",
    "_operator.mod": "remainder",
    "torch.sym_min": "minimum",
    "torch.sym_max": "maximum",
}
"""The op that does to tensors what a function does to symbolic numbers."""

TESTS_OF_NUMBERS = {
    "_operator.eq": "==",
    "_operator.ne": "!=",
    "_operator.lt": "<",
    "_operator.le": "<=",
    "_operator.gt": ">",
    "_operator.ge": ">=",
    "_operator.and_": "and",
    "_operator.or_": "or",
    "torch.sym_not": "not",
}
"""The operator of a condition that does what a function does to symbolic numbers."""

VIEWS = REARRANGES | SLICES | {"diagonal", "unfold"}
"""The result shares memory with no operand but `self`."""

_KNOWN_NAMESPACES = ("aten", "prims", "quantized_decomposed")


@lru_cache(maxsize=4096)
def classified(target: str) -> tuple[str, str, bool]:
    """The name that the tables use, which arguments are written, and whether the result is new.

    Written are `none`, the `first`, the tensors passed as `keywords` (the `out=` forms), or `all`.
    An op of another library may write anything, since an archive does not say what it declares.
    """
    if target in ON_NUMBERS:
        return ON_NUMBERS[target], "none", True
    namespace, _, full_name = target.partition(".")
    name, _, overload = full_name.partition(".")
    if namespace.startswith("quantized") and "embedding" in name and "pack" not in name:
        return "quantized_embedding", "none", True
    if namespace not in _KNOWN_NAMESPACES:
        return "unknown", "none" if name in WRITE_NO_OPERAND else "all", name in WRITE_NO_OPERAND
    writes = "none" if overload == "default" else "keywords"
    if name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
        name, writes = name[:-1], "none" if name == "detach_" else "first"
    is_copy = name.endswith("_copy") and name.removesuffix("_copy") in VIEWS
    plain = name.removesuffix("_copy") if is_copy else name
    op = SYNONYMS.get(f"{name}.{overload}") or SYNONYMS.get(plain, plain)
    return op if namespace == "aten" else "unknown", writes, is_copy or op in NEW_MEMORY
