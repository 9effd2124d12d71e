"""The dims at whose size 1 compiled code cannot be trusted.

A compiler takes each dynamic size to be at least 2, and leaves out the tests that this makes
needless. At size 1, `x.narrow(0, 0, 2)` then reads past the end of `x`, where torch would raise.
So a dim may be 1 only if each op is known not to depend on that, or passes the axis on unchanged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from exportkit._contract.limits import ops
from exportkit._contract.limits.flow import Term
from exportkit._contract.limits.lookups import INDEXING_OPS, number_of
from exportkit._symbolic.expressions import Condition, Expr, Op, apply, symbols
from exportkit._symbolic.intervals import ASSUMED_MIN

# These do the same at every size. The indices of lookups and the ends of slices have other checks.
_ANY_SIZE = {
    *(ops.REARRANGES | ops.JOINS | ops.ARITHMETIC | ops.COMPARISONS | ops.FILLS.keys()),
    *(INDEXING_OPS - {"max_unpool2d", "max_unpool3d"}),
    *("slice", "either", "getitem", "arange", "empty", "empty_like", "new_empty", "eye"),
    *("sym_size", "sym_numel", "sym_stride", "_assert_scalar", "_assert_tensor_metadata"),
    *("sum", "mean", "prod", "any", "all", "var", "std", "var_mean", "linalg_vector_norm"),
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "outer", "repeat_interleave"),
    *("bitwise_or", "__or__", "logical_and", "logical_or", "pow", "nonzero", "masked_select"),
    *("scaled_dot_product_attention", "layer_norm", "native_layer_norm"),
    *("diff", "broadcast_tensors"),
}
# These need an element to choose from, so they are safe for `n` but not for `n - 1`.
_CHOOSE = {"amax", "amin", "max", "min", "argmax", "argmin", "logsumexp"}
_DIVIDE = {"floor_divide", "remainder"}


def needs_of_compilers(terms: Iterable[Term], small: Collection[str]) -> tuple[Condition, ...]:
    """`n >= 2` for each of these dims that some op may need it for."""
    needs: dict[str, str] = {}
    for term in terms if small else ():
        for size in _sizes_that_matter(term):
            needs |= {x: term.op for x in symbols(size) if x in small and x not in needs}
    return tuple(
        Condition(apply(">=", dim, ASSUMED_MIN), reason=f"compiled code may assume it for {op}")
        for dim, op in sorted(needs.items())
    )


def _sizes_that_matter(term: Term) -> Iterator[Expr]:
    if term.op in _DIVIDE and isinstance(divisor := term.arguments.get("other"), Term):
        if not divisor.is_tensor and isinstance(size := number_of(divisor), Op):
            yield size
        return
    if term.op in _ANY_SIZE or not term.is_tensor or _is_constant_padding(term):
        return
    given = {size for x in term.operands() if x.is_tensor for size in x.shape}
    if term.op == "slice_scatter":
        own, source = (Counter(term.arguments[name].shape) for name in ("self", "src"))
        yield from own - source
    elif term.op in _CHOOSE:
        yield from (size for size in given.difference(term.shape) if isinstance(size, Op))
    elif term.result == 0:  # A later result, such as the means of a norm, may have fewer axes.
        yield from given.symmetric_difference(term.shape)


def _is_constant_padding(term: Term) -> bool:
    is_pad = term.op == "pad" and term.arguments.get("mode", "constant") == "constant"
    return is_pad or term.op == "constant_pad_nd"
