"""Whether two elements of one tensor can be the same place in memory."""

from collections.abc import Iterable


def may_overlap_itself(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether a tensor with these `(stride, size)` pairs may hold one element twice.

    That is so after `expand`, and after `unfold` with windows that overlap.
    """
    reach = 0
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
