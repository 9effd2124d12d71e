"""Writing an assumption as a `torch._check`, in the model's own variables and expressions."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from exportkit._draft import comparisons
from exportkit._draft.data.assumptions import Assumption, Names, Origin
from exportkit._draft.rewrite.sorts import Sorts
from exportkit._draft.source import Instruction, line_range
from exportkit._torch.tracing.printing import python_source


@dataclass(frozen=True)
class Check:
    """The condition of one `torch._check`.

    Attributes:
        code: Its source, which may use variables that the fix adds.
        meaning: Its source with the model's expressions in the place of those variables.
        unnamed: The origins of the values that the user must put in a variable by hand.
    """

    code: str
    meaning: str
    unnamed: tuple[Origin | None, ...]


@dataclass(frozen=True)
class _Extraction:
    """A part of a statement that moves into a new variable, so that a check can come before it.

    Attributes:
        part: The expression that the variable replaces.
        assigned: The expression that the variable is set to, such as `part.item()`.
        suffix: What to add to the variable to get the checked number, such as `.shape[0]`.
    """

    part: ast.expr
    assigned: ast.expr
    suffix: str = ""


class CheckWriter:
    """Writes the checks for one statement."""

    def __init__(
        self, instruction: Instruction, origins: Mapping[sympy.Symbol, Origin], taken: set[str]
    ) -> None:
        self._taken = taken
        self._by_hand: dict[Any, tuple[str, str]] = {}
        self._statement = instruction.statement
        self._code = instruction.code
        self._origins = origins
        self._variables: dict[ast.expr, tuple[str, ast.expr]] = {}

    @property
    def adds_variables(self) -> bool:
        return bool(self._variables)

    def check(self, assumed: Assumption) -> Check:
        names, meanings, unnamed = dict(assumed.names), dict(assumed.names), []
        for symbol in sorted(_unnamed(assumed.condition, names), key=str):
            origin = self._origins.get(symbol)
            if origin and (value := self._extraction(origin, assumed)):
                if value.part not in self._variables:
                    self._variables[value.part] = (self._new_name(), value.assigned)
                name = self._variables[value.part][0] + value.suffix
                meaning = ast.unparse(_without_not(value.part)) + value.suffix
            else:
                unnamed.append(origin)
                # Each run of an instruction makes a new symbol, but they share one variable.
                key = (origin and (origin.instruction, origin.axis), len(unnamed))
                if key not in self._by_hand:
                    self._by_hand[key] = (self._new_name(), str(origin or "the value"))
                name = self._by_hand[key][0]
                meaning = f"<{origin or 'a value'}>"
            part = origin.expr if origin else symbol
            names[part], meanings[part] = name, meaning
        code, meaning = (python_source(assumed.condition, each) for each in (names, meanings))
        return Check(code, meaning.replace("torch.sym_not(", "not ("), tuple(unnamed))

    def fix(self, checks: Sequence[Check]) -> str:
        statement = self._statement
        lines = [f"{name} = {ast.unparse(value)}" for name, value in self._variables.values()]
        lines += dict.fromkeys(f"torch._check({check.code})" for check in checks)
        if statement and self._replaces_line:
            names = {part: _use(name, part) for part, (name, _) in self._variables.items()}
            before, after = (list(map(ast.unparse, each)) for each in statement.on_its_line)
            lines += ["# and write the `elif` as:"] * statement.is_elif
            lines = [*before, *lines, statement.head_with(names), *after]
        heading = f"# If this holds for every input, or to give up the others, {self._where()}:"
        return "\n".join([heading, *lines])

    @property
    def _replaces_line(self) -> bool:
        return bool(self._variables or (self._statement and self._statement.on_its_line[0]))

    def _where(self) -> str:
        """The words that tell the user where to put the fix."""
        statement = self._statement
        if self._by_hand:
            places = [
                f"{what}\n# in a variable, `{name}`," for name, what in self._by_hand.values()
            ]
            return f"put {' and '.join(places)} and before it is used add"
        if statement is None:
            is_inline = self._code.co_name.startswith("<")
            return (
                "spell this out as statements, and add" if is_inline else "insert above this line"
            )
        if statement.is_elif:
            return "insert above the `if` of this `elif`"
        if self._replaces_line:
            return f"replace {line_range(*statement.lines_of_head)} with"
        return f"insert above line {statement.node.lineno}"

    def _new_name(self) -> str:
        code = self._code
        taken = {*code.co_varnames, *code.co_names, *code.co_freevars, *code.co_cellvars}
        candidates = itertools.chain(["value"], (f"value_{n}" for n in itertools.count(2)))
        name = next(name for name in candidates if name not in taken | self._taken)
        self._taken.add(name)
        return name

    def _extraction(self, origin: Origin, assumed: Assumption) -> _Extraction | None:
        """How to get a symbol into a variable, if this statement is the one that computes it."""
        if self._statement is None:
            return None
        match assumed.place.instruction.computed:
            case ast.Call(ast.Name("len"), [tensor]) if assumed.fixes_a_symbol:
                return _Extraction(tensor, tensor, ".shape[0]")
        if origin.instruction.statement != self._statement:
            return None
        if chain := origin.instruction.chain:
            links = comparisons.links(chain)
            both = functools.reduce(lambda a, b: ast.BinOp(a, ast.BitAnd(), b), links)
            return _Extraction(chain, _method(both, "item"))
        node = origin.instruction.computed
        value = _extract_truth(origin.instruction.tested, node, assumed.place.expression_sorts)
        if value is None:
            return _extract_number(node, origin.axis) if node else None
        # In `mask is not None and mask.any()`, the second part must not run without the first.
        needed = [e for e in self._statement.preconditions(value.part) if not self._has_variable(e)]
        if not needed:
            return value
        return _Extraction(value.part, ast.BoolOp(ast.And(), [*map(_bool, needed), value.assigned]))

    def _has_variable(self, node: ast.expr) -> bool:
        return any(part in self._variables for part in ast.walk(node))


def _extract_truth(
    tested: ast.expr | None, node: ast.expr | None, sorts: Sorts
) -> _Extraction | None:
    if tested:
        return _Extraction(tested, _truth(tested))
    if node and (tensor := comparisons.as_tensor(_without_not(node), sorts)):
        return _Extraction(node, _method(tensor, "item"))
    match node:
        case ast.Call(ast.Name("bool"), [operand]):
            return _Extraction(node, _truth(operand))
    return None


def _without_not(node: ast.expr) -> ast.expr:
    """`a in b` for `a not in b`, since that is the value that the trace sees. Others stay."""
    match node:
        case ast.Compare(item, [ast.NotIn()], owners):
            return ast.Compare(item, [ast.In()], owners)
    return node


def _use(name: str, part: ast.expr) -> ast.expr:
    """The expression that takes the place of `part` once it is in the variable `name`."""
    return ast.Name(name) if _without_not(part) is part else ast.UnaryOp(ast.Not(), ast.Name(name))


def _extract_number(node: ast.expr, axis: int | None) -> _Extraction | None:
    if axis is not None:
        return _Extraction(node, node, f"{'[0]' * _gives_indices(node)}.shape[{axis}]")
    match node:
        case ast.Call(ast.Name("int" | "float" | "range"), [operand]):
            return _Extraction(operand, _method(operand, "item"))
        case ast.Call(ast.Attribute(_, "item")):
            return _Extraction(node, node)
        case ast.Subscript(_, index) if not isinstance(index, ast.Tuple | ast.Slice):
            return _Extraction(index, _method(index, "item"))
    return None


def _gives_indices(node: ast.expr) -> bool:
    """Whether a call gives a tuple of index tensors, as `torch.where(mask)` does."""
    match node:
        case ast.Call(ast.Attribute(_, "where"), [_], []):
            return True
        case ast.Call(keywords=[ast.keyword("as_tuple", ast.Constant(True))]):
            return True
    return False


def _unnamed(expr: sympy.Basic, names: Names) -> set[sympy.Symbol]:
    """The symbols of `expr` that are in no part of it that has a name."""
    if expr in names or (isinstance(expr, sympy.Ne) and expr.negated in names):
        return set()
    return {expr} if expr.is_Symbol else set().union(*(_unnamed(a, names) for a in expr.args))


def _method(owner: ast.expr, name: str) -> ast.expr:
    return ast.Call(ast.Attribute(owner, name), [], [])


def _bool(test: ast.expr) -> ast.expr:
    """The test as a bool, which is the only type that `torch._check` takes."""
    return test if isinstance(test, ast.Compare) else ast.Call(ast.Name("bool"), [test], [])


def _truth(tensor: ast.expr) -> ast.expr:
    """An expression for the truth of a tensor that export can trace."""
    match tensor:
        case ast.Compare() | ast.Call(ast.Attribute(_, "any" | "all")):
            return _method(tensor, "item")
    return _method(_method(tensor, "bool"), "item")
