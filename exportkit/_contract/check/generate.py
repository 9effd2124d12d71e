"""Generating the fast check: straight-line Python that accepts a call or not, and says no more.

Only names that are made here, and numbers, reach the source. Keys, field names and constants are
bound values, so no text from a program or a file is ever compiled.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from typing_extensions import assert_never

from exportkit._contract import steps
from exportkit._contract.check import classes, matching
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    Alias,
    ConstantLeaf,
    ElementLimit,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    TensorLeaf,
    argument_path,
)
from exportkit._formats.type_names import DICT, LIST, TUPLE
from exportkit._symbolic.expressions import (
    FUNCTIONS,
    UNDEFINED,
    Condition,
    Expr,
    render,
    substitute,
)
from exportkit._symbolic.solve import SIZE, Polynomial
from exportkit._torch.patches import compile_functions

Accept: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
"""From args and kwargs to the graph's flat inputs, or to None if the call is not accepted."""

_BUILTIN = {TUPLE: "tuple", LIST: "list", DICT: "dict"}
_HELPERS = {
    **FUNCTIONS,
    "has_type": classes.has_type,
    "has_type_of": matching.has_type_of,
    "open_custom": matching.open_custom,
    "is_constant": matching.is_constant,
    "inf": math.inf,
    # A missing key or field, a wrong length or rank, or the shape of a nested tensor.
    "MISMATCH": (LookupError, AttributeError, RuntimeError, *UNDEFINED),
}


def generate_check(
    plan: Plan, library: ArrayLibrary, more_steps: Iterable[steps.CheckStep] = ()
) -> Accept:
    writer = _Writer(library)
    for step in (*plan.enforced_steps(), *more_steps):
        writer.write(step)
    source = writer.source(plan.inputs)
    accept: Accept = compile_functions("check", source, writer.namespace, "accept")[0]
    return accept


class _Writer:
    """Writes the lines of each step. Every value and every dim gets a local variable."""

    def __init__(self, library: ArrayLibrary) -> None:
        self._library = library
        self.namespace: dict[str, Any] = _HELPERS | {
            "Array": library.array,
            "has_strides": library.has_strides,
            "all_within": library.all_within,
            "can_stand_for": library.can_stand_for,
        }
        self._lines: list[str] = []
        self._variables = (f"v{number}" for number in itertools.count())
        self._at: dict[str, str] = {}
        self._dims: dict[str, Expr] = {}
        self._ranks: dict[str, int] = {}
        self._axes: dict[str, list[str]] = {}
        self._shapes: dict[tuple[Expr, ...], str] = {}
        self._attributes: dict[tuple[str, str], str] = {}

    def source(self, inputs: Iterable[str]) -> str:
        body = "".join(f"        {line}\n" for line in self._lines)
        return (
            f"def accept(args, kwargs):\n    try:\n{body}    except MISMATCH:\n"
            f"        return None\n    return {_tuple(self._at[path] for path in inputs)}\n"
        )

    def write(self, step: steps.CheckStep) -> None:
        match step:
            case steps.Bind():
                self._bind_arguments(step)
            case steps.Open(path, container):
                paths = (container.path_to(path, key) for key in container.keys)
                self._at.update(zip(paths, self._open(step, self._at[path]), strict=True))
            case steps.HasKind(path, leaf):
                self._refuse_if(self._is_other_kind(self._at[path], leaf))
            case steps.HasAttribute():
                self._has_attribute(step)
            case steps.HasRank(path, rank):
                self._ranks[path] = rank  # Reading the sizes tests this too.
            case steps.ReadDim():
                self._read_dim(step)
            case steps.HasSizes():
                self._has_sizes(step)
            case steps.HasStrides():
                self._has_strides(step)
            case steps.HasElements(limits):
                self._refuse_if(f"not all_within({', '.join(map(self._element_test, limits))})")
            case Condition(expr):
                self._refuse_if(f"not ({self._code(expr)})")
            case Alias():
                self._alias(step)
            case _:
                assert_never(step)

    def _global(self, value: object) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _refuse_if(self, test: str) -> None:
        self._lines.append(f"if {test}: return None")

    def _assign(self, source: str) -> str:
        variable = next(self._variables)
        self._lines.append(f"{variable} = {source}")
        return variable

    def _unpack(self, source: str, count: int) -> list[str]:
        variables = list(itertools.islice(self._variables, count))
        self._lines.append(f"{_tuple(variables)} = {source}")
        return variables

    def _code(self, expr: Expr) -> str:
        return render(substitute(expr, self._dims))

    def _alias(self, step: Alias) -> None:
        first, *others = (self._at[path] for path in step.paths)
        for other in others:
            self._refuse_if(f"not can_stand_for({first}, {other}, {self._global(step)})")

    def _element_test(self, limit: ElementLimit) -> str:
        low = "-inf" if limit.min is None else self._code(limit.min)
        high = "inf" if limit.max is None else self._code(limit.max)
        return _tuple([self._at[limit.path], low, high, self._global(limit)])

    def _bind_arguments(self, step: steps.Bind) -> None:
        keywords = [argument.name for argument in step.arguments if argument.keyword]
        self._refuse_if(f"len(kwargs) != {len(keywords)}" if keywords else "kwargs")
        variables = self._unpack("args", len(step.arguments) - len(keywords))
        variables += [self._assign(f"kwargs[{self._global(name)}]") for name in keywords]
        paths = (argument_path(argument.name) for argument in step.arguments)
        self._at.update(zip(paths, variables, strict=True))

    def _open(self, step: steps.Open, variable: str) -> list[str]:
        node = step.container
        if node.kind == "custom":
            return self._unpack(f"open_custom({variable}, {self._global(node)})", len(node.keys))
        if node.kind == "record":
            opener = self._global(matching.record_opener(node))
            return self._unpack(f"{opener}({variable})", len(node.keys))
        test = f"not has_type_of({variable}, {self._global(node)})"
        if builtin := _BUILTIN.get(node.type):
            test = f"type({variable}) is not {builtin} and {test}"
        self._refuse_if(test)
        if node.kind == "sequence":
            return self._unpack(variable, len(node.keys))
        self._refuse_if(f"len({variable}) != {len(node.keys)}")
        if step.keys_in_order:
            self._refuse_if(f"tuple({variable}) != {self._global(node.keys)}")
        elif node.type != DICT:  # Looking up a missing key would add it to a defaultdict.
            self._refuse_if(f"{variable}.keys() != {self._global(frozenset(node.keys))}")
        return [self._assign(f"{variable}[{self._global(key)}]") for key in node.keys]

    def _is_other_kind(self, variable: str, leaf: Leaf) -> str:
        match leaf:
            case TensorLeaf():
                return f"not isinstance({variable}, Array)"
            case NumberLeaf():
                allowed = self._global(self._library.number_types[leaf.type])
                return f"type({variable}) not in {allowed}"
            case ObjectLeaf():
                return f"not has_type({variable}, {self._global(leaf.type)})"
            case ConstantLeaf():
                return self._is_other_constant(variable, leaf)

    def _is_other_constant(self, variable: str, leaf: ConstantLeaf) -> str:
        value = matching.constant_value(leaf)
        thorough = f"not is_constant({variable}, {self._global(leaf)})"
        if not matching.is_constant(value, leaf):
            return thorough
        bound = self._global(value)
        if matching.equality_is_exact(value):
            return f"type({variable}) is not {self._global(type(value))} or {variable} != {bound}"
        return f"{variable} is not {bound} and {thorough}"

    def _has_attribute(self, step: steps.HasAttribute) -> None:
        if step.name in self._library.attributes:
            self._refuse_if(self._has_other_attribute(self._at[step.path], step.name, step.value))

    def _has_strides(self, step: steps.HasStrides) -> None:
        tensor = self._at[step.path]
        wanted = _tuple("None" if each is None else self._code(each) for each in step.strides)
        if step.alignment is not None:
            self._refuse_if(f"not (address := {tensor}.data_ptr()) or address % {step.alignment}")
            self._refuse_if(
                f"{tensor}.stride() != {wanted} or {tensor}.is_neg() or {tensor}.is_conj()"
            )
        elif self._library.has_strides is not None:
            self._refuse_if(f"not has_strides({tensor}, {wanted})")

    def _has_other_attribute(self, variable: str, name: str, value: str) -> str:
        if (name, value) == ("device", "cpu"):
            return f"not {variable}.is_cpu"  # It takes half as long as `device`, which is built.
        if (name, value) not in self._attributes:
            self._attributes[name, value] = self._global(self._library.value_of(name, value))
        actual, wanted = f"{variable}.{name}", self._attributes[name, value]
        differs = f"{actual} != {wanted}"
        # `is` is quicker, but NumPy has equal dtypes that are not the same object.
        return differs if name == "device" else f"{actual} is not {wanted} and {differs}"

    def _axes_of(self, path: str) -> list[str]:
        if path not in self._axes:
            self._axes[path] = self._unpack(f"{self._at[path]}.shape", self._ranks[path])
        return self._axes[path]

    def _size_at(self, site: steps.Site) -> str:
        return self._at[site.path] if site.axis is None else self._axes_of(site.path)[site.axis]

    def _read_dim(self, step: steps.ReadDim) -> None:
        solution, size = step.sources[0].solution, self._size_at(step.sources[0].site)
        if isinstance(solution, Polynomial):
            size = self._assign(f"{self._global(solution)}({size})")
        elif solution != SIZE:
            size = self._assign(render(substitute(solution, {**self._dims, SIZE: size})))
        self._dims[step.dim] = size
        for relation, end in zip("<>", step.limits, strict=True):
            if abs(end) < math.inf:
                self._refuse_if(f"{size} {relation} {end}")

    def _has_sizes(self, step: steps.HasSizes) -> None:
        path, shape = step.path, tuple(site.size for site in step.sites)
        if path not in self._axes and len(shape) == self._ranks.get(path):
            # Tensors of one shape share a tuple: comparing with it is quicker than unpacking.
            if shape not in self._shapes:
                self._shapes[shape] = self._assign(_tuple(map(self._code, shape)))
            self._refuse_if(f"{self._at[path]}.shape != {self._shapes[shape]}")
            return
        if path in self._ranks:
            self._axes_of(path)  # This tests the rank, even where no size is tested.
        for site in step.sites:
            if (actual := self._size_at(site)) != (expected := self._code(site.size)):
                self._refuse_if(f"{actual} != {expected}")


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
