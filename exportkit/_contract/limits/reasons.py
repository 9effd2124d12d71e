"""Saying, in the model's terms, what sets a limit and which input an index comes from."""

from __future__ import annotations

from exportkit._contract.limits import ops
from exportkit._contract.limits.flow import IndexingCall, Term, sweep
from exportkit._contract.limits.lookups import ASSERTS_OF_ONE_HOT, Lookup

# The ops that keep an axis of their first operand, wherever the result still has its size.
_KEEP_AXES = ops.CASTS | ops.EXPANDS | ops.MIXES.keys() | {"slice", "view", "reshape", "either"}
_READ_SIZES = {"sym_size", "sym_numel"}


def place_of(call: IndexingCall) -> str:
    """Such as `embedding in encoder.positions`. It names the function that the model called."""
    function, module = call.origin()
    is_plain = function and not function.startswith(("_", "wrap_with_"))
    name = function.removesuffix("_") if is_plain else call.op
    return f"{name} in {module}" if module else name


def reason_for(call: IndexingCall, lookup: Lookup) -> str:
    """What an index must stay inside, such as `the rows of wte.weight`."""
    function = call.origin()[0]
    is_class = function.endswith(("_loss", "cross_entropy")) or call.op in ASSERTS_OF_ONE_HOT
    if lookup.table is None or is_class:
        return f"the {'outputs' if 'unpool' in call.op else 'classes'} of {place_of(call)}"
    name = _name_of(lookup.table, lookup.axis) or f"the operand of {place_of(call)}"
    if lookup.table is call.arguments.get("offsets"):
        return f"the bags of {place_of(call)}"
    if lookup.offsets:
        return f"the offsets into {name}"
    if lookup.axis is None:
        return f"the elements of {name}"
    return f"axis {lookup.axis} of {name}" if lookup.axis else f"the rows of {name}"


def _name_of(term: Term, axis: int | None) -> str | None:
    """The input or the stored tensor that has this axis of the term, if there is one."""
    while term.op in _KEEP_AXES:
        first = term.operands()[0]
        if axis is None or len(first.shape) != len(term.shape):
            if first.shape != term.shape:
                return None
        elif first.shape[axis] != term.shape[axis]:
            return None
        term = first
    if "tensor" in term.arguments and not isinstance(term.arguments["tensor"], Term):
        return str(term.arguments["tensor"].name)
    return term.arguments["path"] if term.op == "input" else None


class Blame:
    """Finds the input that is most likely at fault for a bad index."""

    def __init__(self) -> None:
        self._known: dict[Term, tuple[int, str]] = {}

    def __call__(self, index: object) -> str:
        """Its path, or "" if the index depends on no input."""
        if not isinstance(index, Term):
            return ""
        return str(sweep(index, self._known, Term.operands, self._compute)[1])

    def _compute(self, term: Term) -> tuple[int, str]:
        """An integer input is ranked first, then any other, then one that gives only a size."""
        if term.op == "input":
            return int(term.dtype not in ops.INTEGERS), term.arguments["path"]
        ranked = map(self._known.__getitem__, term.operands())
        rank, path = min(ranked, key=lambda pair: pair[0], default=(3, ""))
        return max(rank, 2 if term.op in _READ_SIZES else 0), path
