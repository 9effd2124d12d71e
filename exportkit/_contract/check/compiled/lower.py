"""Turning the steps of a plan into instructions for `machine.c`, which describes each of them.

What the machine cannot do itself, such as arithmetic on floats, it does by calling the function
that the check in Python calls.
"""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, reduce
from operator import attrgetter, methodcaller
from typing import Any

import torch
from typing_extensions import assert_never

from exportkit._contract import steps
from exportkit._contract.check import classes, matching
from exportkit._contract.check.compiled import machine
from exportkit._contract.check.generate import Accept
from exportkit._contract.check.tensors import TENSORS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    Alias,
    ConstantLeaf,
    ContainerNode,
    ElementLimit,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    TensorLeaf,
    argument_path,
)
from exportkit._formats.type_names import DICT, LIST, TUPLE
from exportkit._symbolic.expressions import Condition, Expr, Op, evaluate, substitute, symbols
from exportkit._symbolic.solve import SIZE, Polynomial

_ANY, _LEAST, _MOST = -1, -(2**63), 2**63 - 1
_ARGS, _KWARGS = 0, 1
_SEQUENCES = {TUPLE: tuple, LIST: list}
_NUMBERS = {"float": float, "bool": bool}

# DLPack's code and bits for each dtype. The types of 8 bits are left out, since torch describes
# `uint4` and its like in the same way. Those are told by their `dtype` attribute.
_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}
_CPU, _CUDA, _ROCM = 1, 2, 10
_IS_NEGATED, _IS_CONJUGATED = methodcaller("is_neg"), methodcaller("is_conj")
_ARITHMETIC = {"+": "ADD", "*": "MULTIPLY", "//": "DIVIDE", "%": "REMAINDER", "==": "EQUAL"}
_LOGIC = {"<", ">", "<=", ">=", "!=", "not", "and", "or", "if", "min", "max"}


def lower(
    plan: Plan, more_steps: Iterable[steps.CheckStep], capsule: object, fallback: Accept
) -> machine.Check:
    program = _Lowering(plan)
    for step in (*plan.enforced_steps(), *more_steps):
        program.add(step)
    return machine.Check(
        program.code.tobytes(),
        tuple(program.constants),
        tuple(program.at[path] for path in plan.inputs),
        program.value_count,
        program.number_count,
        capsule,
        torch.Tensor,
        torch.nn.Parameter,
        fallback,
    )


class _Lowering:
    """Writes the instructions of each step. Every value and every number gets a register."""

    def __init__(self, plan: Plan) -> None:
        self.code = array("q")
        self.constants: list[Any] = []
        self.at: dict[str, int] = {}
        self.value_count, self.number_count = 2, 0
        self._leaves = plan.leaves
        self._numbers: dict[Expr, int] = {}
        self._sizes: dict[str, int] = {}
        self._codes: dict[str, int] = {}

    def add(self, step: steps.CheckStep) -> None:
        match step:
            case steps.HasAttribute():
                self._has_attribute(step)
            case steps.HasKind(path, leaf):
                self._has_kind(path, leaf)
            case steps.HasRank(path, rank):
                dtype, device = (self._codes.pop(name, _ANY) for name in ("dtype", "device"))
                self._sizes[path] = self._new_numbers(rank)
                self._emit(machine.TENSOR, self.at[path], dtype, device, rank, self._sizes[path])
            case steps.HasSizes(_, sites):
                self._has_sizes(sites)
            case steps.Bind():
                self._bind(step)
            case steps.Open(path, node):
                first = self._open(step, self.at[path])
                self.at.update(
                    (node.path_to(path, key), first + i) for i, key in enumerate(node.keys)
                )
            case steps.ReadDim():
                self._read_dim(step)
            case steps.HasStrides():
                self._has_strides(step)
            case steps.HasElements(limits):
                self._has_elements(limits)
            case Condition(expr):
                self._require(expr)
            case Alias():
                self._alias(step)
            case _:
                assert_never(step)

    def _emit(self, op: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, e: int = 0) -> None:
        self.code.extend((op, a, b, c, d, e))

    def _constants(self, *values: object) -> int:
        # The machine compares the addresses of keys first.
        self.constants += (sys.intern(x) if type(x) is str else x for x in values)
        return len(self.constants) - len(values)

    def _new_values(self, count: int) -> int:
        self.value_count += count
        return self.value_count - count

    def _new_numbers(self, count: int) -> int:
        self.number_count += count
        return self.number_count - count

    def _compute(self, op: int, a: int, b: int = 0, c: int = 0) -> int:
        self._emit(op, a, b, c, e=(result := self._new_numbers(1)))
        return result

    def _call(self, function: Callable[..., Any], *values: int, numbers: Sequence[int] = ()) -> int:
        """Call a Python function on some values and then some numbers, and give its result."""
        count, first = len(values) + len(numbers), values[0] if values else 0
        if count != 1 or numbers:
            first = self._new_values(count)
            for place, register in enumerate([*values, *numbers]):
                self._emit(
                    machine.MOVE if place < len(values) else machine.BOX, register, c=first + place
                )
        result = self._new_values(1)
        self._emit(machine.CALL, first, count, result, self._constants(function))
        return result

    def _is(self, value: int, constant: object, *, or_equals: bool = False) -> None:
        self._emit(machine.IS, value, d=self._constants(constant), e=or_equals)

    def _bind(self, step: steps.Bind) -> None:
        keywords = [argument.name for argument in step.arguments if argument.keyword]
        first, count = self._new_values(len(step.arguments)), len(step.arguments) - len(keywords)
        self._emit(machine.UNPACK, _ARGS, count, first, self._constants(tuple))
        self._emit(machine.ITEMS, _KWARGS, len(keywords), first + count, self._constants(*keywords))
        self.at.update((argument_path(x.name), first + i) for i, x in enumerate(step.arguments))

    def _open(self, step: steps.Open, value: int) -> int:
        node = step.container
        place = (value, len(node.keys), first := self._new_values(len(node.keys)))
        if node.kind == "record":
            op, cls, skipped = _record_reading(node)
            opener = matching.record_opener(node)
            self._emit(op, *place, self._constants(opener, cls, skipped, *node.keys))
        elif node.kind == "sequence" and node.type in _SEQUENCES:
            self._emit(machine.UNPACK, *place, self._constants(_SEQUENCES[node.type]))
        elif node.kind == "mapping" and node.type == DICT:
            self._emit(machine.ITEMS, *place, self._constants(*node.keys), step.keys_in_order)
        else:
            self._emit(machine.OPEN, *place, self._constants(partial(_children, step)))
        return first

    def _has_kind(self, path: str, leaf: Leaf) -> None:
        value = self.at[path]
        match leaf:
            case TensorLeaf():
                pass  # The step for its rank tests this.
            case NumberLeaf("int"):
                self._sizes[path] = self._compute(machine.UNBOX, value)
            case NumberLeaf():
                self._emit(machine.HAS_TYPE, value, d=self._constants(_NUMBERS[leaf.type]))
            case ObjectLeaf():
                self._is(self._call(partial(classes.has_type, name=leaf.type), value), True)
            case ConstantLeaf():
                constant = matching.constant_value(leaf)
                is_known = matching.is_constant(constant, leaf)
                if is_known and matching.equality_is_exact(constant):
                    self._is(value, constant, or_equals=True)
                elif is_known and not isinstance(constant, float | tuple | list | dict):
                    self._is(value, constant)
                else:
                    self._is(self._call(partial(matching.is_constant, constant=leaf), value), True)

    def _has_attribute(self, step: steps.HasAttribute) -> None:
        if (code := _dlpack_code(step.name, step.value)) is not None:
            self._codes[step.name] = code
        elif (step.name, step.value) != ("layout", "strided"):  # DLPack describes no other layout.
            actual = self._call(attrgetter(step.name), self.at[step.path])
            self._is(actual, TENSORS.value_of(step.name, step.value), or_equals=True)

    def _size_at(self, site: steps.Site) -> int:
        return self._sizes[site.path] + (site.axis or 0)

    def _has_sizes(self, sites: Iterable[steps.Site]) -> None:
        for site in sites:
            if (actual := self._size_at(site)) != (wanted := self._number(site.size)):
                self._emit(machine.SAME, actual, wanted)

    def _read_dim(self, step: steps.ReadDim) -> None:
        solution, size = step.sources[0].solution, self._size_at(step.sources[0].site)
        if isinstance(solution, Polynomial):
            size = self._compute(machine.UNBOX, self._call(solution, numbers=[size]))
        elif solution != SIZE:
            self._numbers[name := f"<size for {step.dim}>"] = size
            size = self._number(substitute(solution, {SIZE: name}))
        self._numbers[step.dim] = size
        low, high = step.limits
        if low > _MOST or high < _LEAST:
            self._require(False)
        elif low > _LEAST or high < _MOST:
            self._emit(machine.WITHIN, size, int(max(low, _LEAST)), int(min(high, _MOST)))

    def _require(self, test: Expr) -> None:
        if _is_integer(test):
            self._emit(machine.REQUIRE, self._number(test))
        else:
            self._is(self._call(bool, self._in_python(test)), True)

    def _in_python(self, expr: Expr) -> int:
        names = symbols(expr)
        numbers = [self._numbers[name] for name in names]
        return self._call(
            lambda *x: evaluate(expr, dict(zip(names, x, strict=True))), numbers=numbers
        )

    def _number(self, expr: Expr) -> int:
        """The register that holds the value of an expression."""
        if isinstance(expr, float):  # It must not be taken for the int that it equals.
            return self._compute(machine.UNBOX, self._in_python(expr))
        if expr not in self._numbers:
            if not _is_integer(expr):
                self._numbers[expr] = self._compute(machine.UNBOX, self._in_python(expr))
            elif isinstance(expr, Op):
                self._numbers[expr] = self._operation(expr.name, list(map(self._number, expr.args)))
            else:
                self._numbers[expr] = self._compute(machine.SET, int(expr))
        return self._numbers[expr]

    def _operation(self, name: str, operands: list[int]) -> int:
        less, select = partial(self._compute, machine.LESS), partial(self._compute, machine.SELECT)
        if name in _ARITHMETIC:
            return reduce(partial(self._compute, getattr(machine, _ARITHMETIC[name])), operands)
        if name == "not":
            return self._compute(machine.EQUAL, operands[0], self._number(0))
        if name in ("!=", "<=", ">="):
            opposite = {"!=": "==", "<=": ">", ">=": "<"}[name]
            return self._operation("not", [self._operation(opposite, operands)])
        pairwise: dict[str, Callable[[int, int], int]] = {
            "<": less,
            ">": lambda x, y: less(y, x),
            "and": lambda x, y: select(x, y, x),
            "or": lambda x, y: select(x, x, y),
            "min": lambda x, y: select(less(x, y), x, y),
            "max": lambda x, y: select(less(x, y), y, x),
        }
        return select(*operands) if name == "if" else reduce(pairwise[name], operands)

    def _has_strides(self, step: steps.HasStrides) -> None:
        tensor, zero = self.at[step.path], self._number(0)
        wanted = [self._number(_ANY if each is None else each) for each in step.strides]
        for register, stride in zip(wanted, step.strides, strict=True):
            if stride is not None and not (isinstance(stride, int) and stride >= 0):
                self._emit(machine.WITHIN, register, 0, _MOST)  # Or it could be read as `_ANY`.
        first = self.number_count
        for register in wanted:
            self._compute(machine.ADD, register, zero)
        self._emit(machine.STRIDES, tensor, len(wanted), first, step.alignment or 0)
        if step.alignment is not None:
            self._is(self._call(_IS_NEGATED, tensor), False)
            self._is(self._call(_IS_CONJUGATED, tensor), False)

    def _has_elements(self, limits: Sequence[ElementLimit]) -> None:
        others = []
        for limit in limits:
            leaf, tensor = self._leaves[limit.path], self.at[limit.path]
            ends = [
                _LEAST if limit.min is None else limit.min,
                _MOST if limit.max is None else limit.max,
            ]
            is_index = isinstance(leaf, TensorLeaf) and leaf.dtype in ("int32", "int64")
            is_simple = (
                limit.stretch is None and not limit.offsets and _is_integer(limit.ignore_index or 0)
            )
            if is_index and is_simple and isinstance(leaf, TensorLeaf) and leaf.device == "cpu":
                low, high, also = map(self._number, [*ends, limit.ignore_index or 0])
                self._is(self._call(_IS_NEGATED, tensor), False)
                self._emit(
                    machine.ELEMENTS, tensor, low, high, also, limit.ignore_index is not None
                )
            else:
                others.append(limit)
        if others:
            tensors = [self.at[limit.path] for limit in others]
            names = [x for limit in others for end in (limit.min, limit.max) for x in symbols(end)]
            test = partial(_all_within, others, names)
            self._is(self._call(test, *tensors, numbers=[self._numbers[x] for x in names]), True)

    def _alias(self, step: Alias) -> None:
        first, *others = (self.at[path] for path in step.paths)
        for other in others:
            self._is(self._call(lambda x, y: TENSORS.can_stand_for(x, y, step), first, other), True)


def _is_integer(expr: Expr) -> bool:
    """Whether the machine's own arithmetic can work out an expression."""
    if isinstance(expr, Op):
        return (expr.name in _ARITHMETIC or expr.name in _LOGIC) and all(
            map(_is_integer, expr.args)
        )
    return isinstance(expr, str) or (isinstance(expr, int) and _LEAST <= expr <= _MOST)


@lru_cache(maxsize=64)
def _dlpack_code(name: str, value: str) -> int | None:
    """A dtype or a device, packed into one number as the machine packs DLPack's."""
    if name == "dtype" and value in _DTYPES:
        code, bits = _DTYPES[value]
        return 1 << 16 | code << 8 | bits
    kind, _, index = value.partition(":")
    if name == "device" and kind == "cuda" and index.isdecimal() and len(index) < 4:
        return (_ROCM if torch.version.hip else _CUDA) << 32 | int(index)
    return _CPU << 32 if (name, value) == ("device", "cpu") else None


def _record_reading(node: ContainerNode) -> tuple[int, type | None, frozenset[str]]:
    """The instruction that opens a record, the class that it is quick for, and names to skip."""
    cls = classes.node_class(node.type)
    fields = cls and classes.registered_fields(cls)
    names = fields.names if fields and not fields.can_override else None
    if names is not None and set(names) == set(node.keys):
        return machine.ATTRIBUTES, cls, frozenset()
    skipped = fields.skipped_in_dict() if fields else None
    if skipped is not None and skipped.isdisjoint(node.keys):
        return machine.OWN_DICT, cls, skipped
    return machine.OPEN, None, frozenset()


def _children(step: steps.Open, value: Any) -> Iterable[Any] | None:
    node = step.container
    if node.kind == "custom":
        return matching.open_custom(value, node)
    if not matching.has_type_of(value, node):
        return None
    if node.kind == "sequence":
        return list(value)
    fits = tuple(value) == node.keys if step.keys_in_order else value.keys() == set(node.keys)
    return [value[key] for key in node.keys] if fits else None


def _all_within(limits: Sequence[ElementLimit], names: Sequence[str], *operands: Any) -> bool:
    dims = dict(zip(names, operands[len(limits) :], strict=True))

    def end(expr: Expr | None, default: float) -> Any:
        return default if expr is None else evaluate(expr, dims)

    pairs = zip(operands, limits, strict=False)
    return TENSORS.all_within(
        *((x, end(y.min, -math.inf), end(y.max, math.inf), y) for x, y in pairs)
    )
