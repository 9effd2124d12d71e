"""Which inputs and stored tensors a call of the program may write.

`flow.py` must not miss a write, so it takes an op that it does not know to write all its operands.
This list is shown to users, so it has only the writes that an op is known to make.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from exportkit._contract.limits import ops
from exportkit._contract.limits.graph import GraphCall
from exportkit._torch.spellings import DROPOUTS, UPDATES_STATISTICS

_COPIES = {"repeat", "tile", "flip", "roll", "item", "_local_scalar_dense"}
_COPIES |= {"contiguous"}  # torch records it only where it made a copy.
_CHANGE_DTYPE = {"reinterpret", "real", "imag", "view_as_real", "view_as_complex"}
_MAY_RETURN_A_VIEW = {
    *(ops.VIEWS - _COPIES),
    *_CHANGE_DTYPE,
    *DROPOUTS,
    *("as_strided", "_reshape_alias", "linalg_diagonal", "adjoint", "mH", "matrix_H", "positive"),
    *("tensor_split", "hsplit", "vsplit", "dsplit", "unsafe_chunk", "unsafe_split", "data"),
    *("conj", "_conj", "_neg_view", "resolve_conj", "resolve_neg", "values", "_values"),
}
# Each result may be a view of the operand at the same position.
_VIEW_EACH = {"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid"}
# In place, these change the sizes and strides of a tensor, but none of its elements.
_RESTRIDE = {"squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided"}
# The tensors that ATen's ops take by keyword and only read. Any other such is an `out=`.
_READ_BY_KEYWORD = {"sorter", "weight", "atol", "rtol", "spacing", "lengths", "offsets"}
_STATISTICS = ("running_mean", "running_var")
_QUANTIZATION = ("running_min", "running_max", "scale", "zero_point")
# The arguments that an op writes, though neither its name nor a keyword says so.
_ALSO_WRITES = {
    "_native_batch_norm_legit": _STATISTICS,
    "_batch_norm_with_update": _STATISTICS,
    "fused_moving_avg_obs_fake_quant": _QUANTIZATION,
    "_fused_moving_avg_obs_fq_helper": _QUANTIZATION,
    "rrelu_with_noise": ("noise",),
}


def written_by(call: GraphCall, arguments: Mapping[Any, Any]) -> Iterable[Any]:
    """The arguments that a call is known to write. Some may be no tensors."""
    op, writes, _ = ops.classified(call.target)
    is_off = any(arguments.get(flag) is False for flag in ("train", "training", "use_input_stats"))
    names = [*call.declared_writes]
    if not is_off:
        names += _STATISTICS if op in UPDATES_STATISTICS else _ALSO_WRITES.get(op, ())
    if writes == "keywords":
        names += [name for name in call.keywords if name not in _READ_BY_KEYWORD]
    elif writes == "first" and op not in _RESTRIDE and not (is_off and op in DROPOUTS):
        names += ["self"] if "self" in arguments else list(arguments)[:1]
    return map(arguments.get, names)


def bases_of(result: Any, op: str, arguments: Mapping[Any, Any], operands: list[Any]) -> list[Any]:
    """The operands of which a result may be a view, for an op that need not make new memory."""
    if op in _VIEW_EACH:
        return operands[result.result : result.result + 1]
    is_copy = arguments.get("copy") or (op in DROPOUTS and arguments.get("train"))
    is_view = op in _MAY_RETURN_A_VIEW or (op == "einsum" and len(operands) == 1)
    if not is_view or is_copy:
        return []
    return [each for each in operands[:1] if each.dtype == result.dtype or op in _CHANGE_DTYPE]
