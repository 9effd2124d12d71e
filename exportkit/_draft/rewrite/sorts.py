"""Telling tensors from numbers in source code, from the values that were seen and from syntax.

These are guesses. A wrong one gives a rewrite that fails its check, and that `patch` leaves out.
"""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from exportkit._draft.rewrite import flow


class Sort(enum.IntEnum):
    """What a value is. Arithmetic on two values gives the later sort."""

    OTHER = enum.auto()
    TRUTH = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    BOOL_TENSOR = enum.auto()
    INT_TENSOR = enum.auto()
    TENSOR = enum.auto()
    FLOAT_TENSOR = enum.auto()

    @property
    def is_tensor(self) -> bool:
        return self >= Sort.BOOL_TENSOR


class Dependence(enum.IntEnum):
    """What the value of an expression may follow, from one call of a program to the next."""

    NOTHING = enum.auto()
    SIZES = enum.auto()
    DATA = enum.auto()


Seen = Mapping[str, Set[Sort]]
"""The sorts that each variable of a function was seen to have."""

_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "norm", "std", "var", "prod", "median"}
_RESULTS = {
    **dict.fromkeys(("any", "all", "bool", "isnan", "isinf", "isfinite"), Sort.BOOL_TENSOR),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "equal", "allclose"), Sort.BOOL_TENSOR),
    **dict.fromkeys(("argmax", "argmin", "argsort", "long", "int", "nonzero"), Sort.INT_TENSOR),
    **dict.fromkeys(("mean", "norm", "std", "var", "float", "double", "sqrt"), Sort.FLOAT_TENSOR),
    **dict.fromkeys(("size", "numel", "nelement", "sym_int"), Sort.INT),
    **dict.fromkeys(("dim", "tolist", "is_floating_point", "is_contiguous", "finfo"), Sort.OTHER),
    **dict.fromkeys(("is_tensor", "is_exporting", "is_compiling", "is_grad_enabled"), Sort.OTHER),
}
_KEEP_DTYPE = {"max", "min", "amax", "amin", "abs", "clone", "flatten", "squeeze", "reshape"}
_BUILTINS = {"int": Sort.INT, "len": Sort.INT, "float": Sort.FLOAT, "range": Sort.INT}
_STATIC_BUILTINS = {"isinstance", "hasattr", "callable", "type"}


def sort_of_value(value: object) -> Sort:
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bool:
            return Sort.BOOL_TENSOR
        return Sort.FLOAT_TENSOR if value.is_floating_point() else Sort.INT_TENSOR
    if isinstance(value, bool | torch.SymBool):
        return Sort.TRUTH
    if isinstance(value, int | torch.SymInt):
        return Sort.INT
    return Sort.FLOAT if isinstance(value, float | torch.SymFloat) else Sort.OTHER


def sorts_in(variables: Mapping[str, object]) -> dict[str, Sort]:
    """The sort of each local variable, and of each tensor and number that `self` holds."""
    sorts = {name: sort_of_value(value) for name, value in variables.items()}
    if isinstance(owner := variables.get("self"), torch.nn.Module):
        tensors = (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        for name, value in (*vars(owner).items(), *tensors):
            if (sort := sort_of_value(value)) is not Sort.OTHER:
                sorts[f"self.{name}"] = sort
    return sorts


def traced_in(variables: Mapping[str, object]) -> dict[str, Dependence]:
    """The variables that hold symbolic numbers during a trace, with what each follows."""
    return {
        name: Dependence.DATA if has_free_unbacked_symbols(value) else Dependence.SIZES
        for name, value in variables.items()
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    }


def is_scalar(node: ast.expr) -> bool:
    """Whether an expression surely has no axes."""
    match node:
        case ast.Constant() | ast.Call(ast.Attribute(ast.Name("torch"), "scalar_tensor")):
            return True
        case ast.Call(ast.Attribute(owner, "detach" | "double")):
            return is_scalar(owner)
        case ast.Call(ast.Attribute(ast.Name("torch"), name), [_], []) | ast.Call(
            ast.Attribute(_, name), [], []
        ):
            return name in (*_REDUCTIONS, "any", "all", "argmax", "argmin", "item")
        case ast.Compare(left, _, [right]) | ast.BinOp(left, _, right):
            return is_scalar(left) and is_scalar(right)
        case ast.UnaryOp(_, operand):
            return is_scalar(operand)
    return False


@dataclass(frozen=True)
class Sorts:
    """Answers questions about the expressions of one function.

    Attributes:
        traced: The numbers that are known to be symbolic in a trace, with what they follow.
        pending: The variables whose definitions are being followed, to stop at a cycle.
    """

    function: ast.AST
    seen: Seen
    traced: Mapping[str, Dependence]
    pending: frozenset[str] = frozenset()

    def of_variable(self, name: str) -> Sort:
        found = set(self.seen.get(name, ()))
        if not any(sort.is_tensor for sort in found):
            # A later assignment, or one in a branch that did not run, may give it a tensor.
            inner, values = self._definitions(name)
            guessed = set(map(inner.of, values))
            found |= guessed if found <= {Sort.OTHER} else {s for s in guessed if s.is_tensor}
        tensors = {sort for sort in found if sort.is_tensor}
        return Sort.TENSOR if len(tensors) > 1 else max(found, default=Sort.OTHER)

    def may_be_number(self, name: str) -> bool:
        inner, values = self._definitions(name)
        found = {*self.seen.get(name, ()), *map(inner.of, values)}
        return not found.isdisjoint((Sort.INT, Sort.FLOAT, Sort.TRUTH))

    def of(self, node: ast.expr) -> Sort:
        match node:
            case ast.Constant(value):
                return sort_of_value(value)
            case ast.Name(name):
                return self.of_variable(name)
            case ast.Subscript(ast.Attribute(_, "shape")):
                return Sort.INT
            case ast.Subscript(owner) | ast.Attribute(owner, "T" | "mT" | "data" | "values"):
                return self.of(owner)
            case ast.Attribute():
                return max(self.seen.get(ast.unparse(node), ()), default=Sort.OTHER)
            case ast.Call():
                return self._of_call(node)
        return self._of_operation(node)

    def _of_operation(self, node: ast.expr) -> Sort:
        match node:
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return Sort.TRUTH
            case ast.Compare(left, _, others):
                return Sort.BOOL_TENSOR if self._joined([left, *others]).is_tensor else Sort.TRUTH
            case ast.BinOp(left, ast.Div(), right):
                return Sort.FLOAT_TENSOR if self._joined([left, right]).is_tensor else Sort.FLOAT
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                return self._joined([left, right])
            case ast.UnaryOp(_, operand):
                return self.of(operand)
            case ast.BoolOp(_, parts):
                return self._joined(parts)
        return Sort.OTHER

    def _joined(self, nodes: Iterable[ast.expr]) -> Sort:
        sorts = set(map(self.of, nodes))
        joined = max(sorts, default=Sort.OTHER)
        is_promoted = Sort.FLOAT in sorts or (Sort.OTHER in sorts and joined != Sort.FLOAT_TENSOR)
        return Sort.TENSOR if joined.is_tensor and joined < Sort.TENSOR and is_promoted else joined

    def _of_call(self, call: ast.Call) -> Sort:
        match call.func:
            case ast.Name(name) if name in _BUILTINS or name in _STATIC_BUILTINS:
                return _BUILTINS.get(name, Sort.TRUTH)
            case ast.Name("bool" | "min" | "max" | "abs" | "round"):
                return self._joined(call.args)
            case ast.Attribute(ast.Name("math" | "np")):
                return Sort.FLOAT
            case ast.Attribute(owner, "item"):
                sorts = {Sort.INT_TENSOR: Sort.INT, Sort.BOOL_TENSOR: Sort.TRUTH}
                return sorts.get(self.of(owner), Sort.FLOAT)
            case ast.Attribute(_, name) if name in _RESULTS:
                return _RESULTS[name]
            case ast.Attribute(owner, name):
                is_torch = ast.unparse(owner) == "torch"
                first = self.of(call.args[0] if is_torch and call.args else owner)
                if first.is_tensor and name in (*_KEEP_DTYPE, "sum"):
                    return max(first, Sort.INT_TENSOR) if name == "sum" else first
                if is_torch or first.is_tensor or name in _REDUCTIONS:
                    return Sort.TENSOR
        return Sort.TENSOR if self._joined(call.args).is_tensor else Sort.OTHER

    def dependence(self, node: ast.expr) -> Dependence:
        match node:
            case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Constant():
                return Dependence.NOTHING
            case ast.Call(ast.Attribute(_, "item" | "tolist")):
                return Dependence.DATA
            case ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size" | "numel")):
                return Dependence.SIZES
            case ast.Call(ast.Name("len"), [owner]):
                return Dependence.SIZES if self.of(owner).is_tensor else Dependence.NOTHING
            case _ if self.of(node).is_tensor:
                return Dependence.DATA
            case ast.Name(name):
                inner, values = self._definitions(name)
                own = self.traced.get(name, Dependence.NOTHING)
                is_number = self.of(node) is not Sort.OTHER
                return max([own, *map(inner.dependence, values if is_number else ())])
            case ast.Call(ast.Name(name), parts) if name not in _STATIC_BUILTINS:
                return max(map(self.dependence, parts), default=Dependence.NOTHING)
            case ast.Call(ast.Attribute(_, "sym_int" | "sym_float"), [number]):
                return self.dependence(number)
            case ast.Attribute() | ast.Call():
                return Dependence.NOTHING
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return max(map(self.dependence, children), default=Dependence.NOTHING)

    def _definitions(self, name: str) -> tuple[Sorts, list[ast.expr]]:
        """What a variable is set to, with the `Sorts` to ask about those values."""
        is_followed = name not in self.pending and len(self.pending) < 4
        values = list(flow.values_of(name, ast.walk(self.function))) if is_followed else []
        return replace(self, pending=self.pending | {name}), values
