"""An assumption as a `torch._check` in the user's own words."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

import sympy

from exportkit._draft import comparisons
from exportkit._draft.data.assumptions import Assumption, Names, Origin
from exportkit._draft.source import Statement, line_range
from exportkit._torch.tracing.real_values import python_source


@dataclass(frozen=True)
class Check:
    code: str
    meaning: str
    """The condition without the variables that the fix brings in."""
    unnamed: tuple[Origin | None, ...]
    """Where the values come from that `code` has no variable for."""


@dataclass(frozen=True)
class _UserValue:
    """A part of a statement that gets a variable, so that it can be checked before it is used."""

    part: ast.expr
    assigned: ast.expr
    suffix: str = ""
    """What leads from the variable to the number, such as `.shape[0]`."""


class CheckWriter:
    """Writes the checks for one statement."""

    def __init__(
        self, statement: Statement | None, code: CodeType, origins: Mapping[sympy.Symbol, Origin]
    ) -> None:
        self._statement = statement
        self._code = code
        self._origins = origins
        self._variables: dict[ast.expr, tuple[str, ast.expr]] = {}

    def check(self, assumed: Assumption) -> Check:
        names, meanings, unnamed = dict(assumed.names), dict(assumed.names), []
        for symbol in sorted(_unnamed(assumed.condition, names), key=str):
            origin = self._origins.get(symbol)
            if origin and (value := self._value(origin, assumed)):
                new = (self._new_name(), value.assigned)
                name = self._variables.setdefault(value.part, new)[0] + value.suffix
                meaning = ast.unparse(_affirmed(value.part)) + value.suffix
            else:
                unnamed.append(origin)
                name = "value" if len(unnamed) == 1 else f"value_{len(unnamed)}"
                meaning = f"<{origin or 'a value'}>"
            part = origin.expr if origin else symbol
            names[part], meanings[part] = name, meaning
        code, meaning = (python_source(assumed.condition, each) for each in (names, meanings))
        return Check(code, meaning.replace("torch.sym_not(", "not ("), tuple(unnamed))

    def fix(self, checks: Sequence[Check]) -> str:
        lines = [f"{name} = {ast.unparse(value)}" for name, value in self._variables.values()]
        lines += [f"torch._check({check.code})" for check in checks]
        if self._statement and self._variables:
            names = {part: _use(name, part) for part, (name, _) in self._variables.items()}
            lines += ["# and write the `elif` as:"] * self._statement.is_elif
            lines.append(self._statement.head_with(names))
        return "\n".join([f"# If this holds for every input, {self._place(checks)}:", *lines])

    def _place(self, checks: Sequence[Check]) -> str:
        statement = self._statement
        if origins := [origin for check in checks for origin in check.unnamed]:
            what = origins[0] or "the value"
            return f"put {what}\n# in a variable, `value`, and before it is used add"
        if statement is None:
            is_inline = self._code.co_name.startswith("<")
            return (
                "spell this out as statements, and add" if is_inline else "insert above this line"
            )
        if statement.is_elif:
            return "insert above the `if` of this `elif`"
        if self._variables:
            return f"replace {line_range(statement.node.lineno, statement.last_line_of_head)} with"
        return f"insert above line {statement.node.lineno}"

    def _new_name(self) -> str:
        code = self._code
        taken = {*code.co_varnames, *code.co_names, *code.co_freevars, *code.co_cellvars}
        taken |= {name for name, _ in self._variables.values()}
        candidates = itertools.chain(["value"], (f"value_{n}" for n in itertools.count(2)))
        return next(name for name in candidates if name not in taken)

    def _value(self, origin: Origin, assumed: Assumption) -> _UserValue | None:
        statement = self._statement
        if statement is None:
            return None
        match statement.computed_at(assumed.site.offset):
            case ast.Call(ast.Name("len"), [tensor]) if assumed.fixes_a_symbol:
                return _UserValue(tensor, tensor, ".shape[0]")
        if origin.code is not self._code:
            return None
        node = statement.computed_at(origin.offset)
        value = _truth_value(statement.tested_at(origin.offset), node)
        if value is None:
            return _number_value(node, origin.axis) if node else None
        # In `mask is not None and mask.any()` the second part cannot stand alone.
        shields = [e for e in statement.shields(value.part) if not self._has_variable(e)]
        if shields:
            return _UserValue(
                value.part, ast.BoolOp(ast.And(), [*map(_bool, shields), value.assigned])
            )
        return value

    def _has_variable(self, node: ast.expr) -> bool:
        return any(part in self._variables for part in ast.walk(node))


def _truth_value(tested: ast.expr | None, node: ast.expr | None) -> _UserValue | None:
    if tested:
        return _UserValue(tested, _truth(tested))
    if node and (tensor := comparisons.as_tensor(_affirmed(node))):
        return _UserValue(node, _method(tensor, "item"))
    match node:
        case ast.Call(ast.Name("bool"), [operand]):
            return _UserValue(node, _truth(operand))
    return None


def _affirmed(node: ast.expr) -> ast.expr:
    """For `a not in b`, the trace sees the value of `a in b`."""
    match node:
        case ast.Compare(item, [ast.NotIn()], owners):
            return ast.Compare(item, [ast.In()], owners)
    return node


def _use(name: str, part: ast.expr) -> ast.expr:
    return ast.Name(name) if _affirmed(part) is part else ast.UnaryOp(ast.Not(), ast.Name(name))


def _number_value(node: ast.expr, axis: int | None) -> _UserValue | None:
    if axis is not None:
        return _UserValue(node, node, f"{'[0]' * _gives_indices(node)}.shape[{axis}]")
    match node:
        case ast.Call(ast.Name("int" | "float" | "range"), [operand]):
            return _UserValue(operand, _method(operand, "item"))
        case ast.Call(ast.Attribute(_, "item")):
            return _UserValue(node, node)
        case ast.Subscript(_, index) if not isinstance(index, ast.Tuple | ast.Slice):
            return _UserValue(index, _method(index, "item"))
    return None


def _gives_indices(node: ast.expr) -> bool:
    """Whether it gives a tuple with a tensor of indices for each axis."""
    match node:
        case ast.Call(ast.Attribute(_, "where"), [_], []):
            return True
        case ast.Call(keywords=[ast.keyword("as_tuple", ast.Constant(True))]):
            return True
    return False


def _unnamed(expr: sympy.Basic, names: Names) -> set[sympy.Symbol]:
    if expr in names or (isinstance(expr, sympy.Ne) and expr.negated in names):
        return set()
    return {expr} if expr.is_Symbol else set().union(*(_unnamed(a, names) for a in expr.args))


def _method(owner: ast.expr, name: str) -> ast.expr:
    return ast.Call(ast.Attribute(owner, name), [], [])


def _bool(test: ast.expr) -> ast.expr:
    """`torch._check` takes no other type."""
    return test if isinstance(test, ast.Compare) else ast.Call(ast.Name("bool"), [test], [])


def _truth(tensor: ast.expr) -> ast.expr:
    match tensor:
        case ast.Compare() | ast.Call(ast.Attribute(_, "any" | "all")):
            return _method(tensor, "item")
    return _method(_method(tensor, "bool"), "item")
