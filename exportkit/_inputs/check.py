"""Generating the fast check: straight-line Python that accepts a call or not, and says no more.

Only names that are made here, and numbers, reach the source. Keys, field names and constants are
bound values, so no text from a program or a file is ever compiled.
"""

from __future__ import annotations

import itertools
import linecache
import math
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, TypeAlias

import torch

from exportkit._inputs import values
from exportkit._inputs.containers import DICT, LIST, TUPLE
from exportkit._inputs.expressions import FUNCTIONS, UNDEFINED, Expr, render, substitute
from exportkit._inputs.plan import Plan, Site
from exportkit._inputs.solve import SIZE, Polynomial
from exportkit._inputs.spec import (
    Constant,
    Container,
    Leaf,
    Node,
    Number,
    Object,
    Tensor,
    argument_path,
    is_graph_input,
)
from exportkit._torch.nodes import has_type

Accept: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
"""From args and kwargs to the graph's flat inputs, or to None if the call is not accepted."""

_BUILTIN = {TUPLE: "tuple", LIST: "list", DICT: "dict"}
_HELPERS = {
    **FUNCTIONS,
    "Tensor": torch.Tensor,
    "has_type": has_type,
    "has_type_of": values.has_type_of,
    "open_custom": values.open_custom,
    "is_constant": values.is_constant,
    "has_strides": values.has_strides,
    "can_stand_for": values.can_stand_for,
    # A missing key or field, a wrong length or rank, or the shape of a nested tensor.
    "MISMATCH": (LookupError, AttributeError, RuntimeError, *UNDEFINED),
}
_numbers = itertools.count(1)


def generate_check(plan: Plan) -> Accept:
    writer = _Writer(plan)
    source = writer.source()
    filename = f"<exportkit check {next(_numbers)}>"
    exec(compile(source, filename, "exec"), writer.namespace)
    accept: Accept = writer.namespace.pop("accept")
    # Tracebacks, debuggers and `inspect.getsource` find the text here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(accept, linecache.cache.pop, filename, None)
    return accept


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.namespace: dict[str, Any] = dict(_HELPERS)
        self._plan = plan
        self._ignore = plan.spec.ignore
        self._lines: list[str] = []
        self._variables = (f"v{number}" for number in itertools.count())
        self._variable_of: dict[str, str] = {}
        self._unpacked: set[str] = set()
        self._dims: dict[str, Expr] = {dim: f"d{n}" for n, dim in enumerate(plan.sources)}
        self._shapes: dict[tuple[Expr, ...], str] = {}
        self._torch_values: dict[tuple[str, str], str] = {}

    def source(self) -> str:
        self._arguments()
        self._find_dims()
        self._sizes()
        self._conditions()
        inputs = [self._variable_of[p] for p, x in self._plan.leaves.items() if is_graph_input(x)]
        body = "".join(f"        {line}\n" for line in self._lines)
        return (
            f"def accept(args, kwargs):\n    try:\n{body}"
            f"    except MISMATCH:\n        return None\n    return {_tuple(inputs)}\n"
        )

    def _bind(self, value: object) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _bind_torch(self, kind: str, name: str) -> str:
        if (kind, name) not in self._torch_values:
            self._torch_values[kind, name] = self._bind(values.torch_value(kind, name))
        return self._torch_values[kind, name]

    def _refuse_if(self, *tests: str) -> None:
        self._lines.append(f"if {' or '.join(tests)}: return None")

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

    def _arguments(self) -> None:
        arguments = self._plan.spec.arguments
        keywords = [argument.name for argument in arguments if argument.keyword]
        self._refuse_if(f"len(kwargs) != {len(keywords)}" if keywords else "kwargs")
        variables = self._unpack("args", len(arguments) - len(keywords))
        variables += [self._assign(f"kwargs[{self._bind(name)}]") for name in keywords]
        for argument, variable in zip(arguments, variables, strict=True):
            self._node(argument.value, variable, argument_path(argument.name))

    def _node(self, node: Node, variable: str, path: str) -> None:
        if isinstance(node, Container):
            children = zip(node.keys, node.children, self._open(node, variable), strict=True)
            for key, child, child_variable in children:
                self._node(child, child_variable, node.path_to(path, key))
        else:
            self._variable_of[path] = variable
            if tests := self._leaf_tests(node, variable):
                self._refuse_if(*tests)

    def _open(self, node: Container, variable: str) -> list[str]:
        if node.kind == "custom":
            return self._unpack(f"open_custom({variable}, {self._bind(node)})", len(node.keys))
        test = f"not has_type_of({variable}, {self._bind(node)})"
        if builtin := _BUILTIN.get(node.type):
            test = f"type({variable}) is not {builtin} and {test}"
        self._refuse_if(test)
        if node.kind == "sequence":
            return self._unpack(variable, len(node.keys))
        if node.kind == "record":
            getters = (self._bind(attrgetter(str(key))) for key in node.keys)
            return [self._assign(f"{getter}({variable})") for getter in getters]
        self._refuse_if(f"len({variable}) != {len(node.keys)}")
        if self._plan.spec.strict:
            self._refuse_if(f"tuple({variable}) != {self._bind(node.keys)}")
        elif node.type != DICT:  # Looking up a missing key would add it to a defaultdict.
            self._refuse_if(f"{variable}.keys() != {self._bind(frozenset(node.keys))}")
        return [self._assign(f"{variable}[{self._bind(key)}]") for key in node.keys]

    def _leaf_tests(self, leaf: Leaf, variable: str) -> list[str]:
        match leaf:
            case Tensor():
                return self._tensor_tests(leaf, variable)
            case Number():
                return [f"type({variable}) not in {self._bind(values.NUMBER_TYPES[leaf.type])}"]
            case Object():
                return [f"not has_type({variable}, {self._bind(leaf.type)})"]
            case Constant():
                return [] if "value" in self._ignore else [self._constant_test(leaf, variable)]

    def _tensor_tests(self, leaf: Tensor, variable: str) -> list[str]:
        tests = [f"not isinstance({variable}, Tensor)"]
        if "dtype" not in self._ignore:
            tests.append(f"{variable}.dtype is not {self._bind_torch('dtype', leaf.dtype)}")
        if "device" not in self._ignore:
            # `is_cpu` takes half as long as `device`, which builds an object.
            elsewhere = f"{variable}.device != {self._bind_torch('device', leaf.device)}"
            tests.append(f"not {variable}.is_cpu" if leaf.device == "cpu" else elsewhere)
        if "layout" not in self._ignore:
            tests.append(f"{variable}.layout is not {self._bind_torch('layout', leaf.layout)}")
        return tests

    def _constant_test(self, leaf: Constant, variable: str) -> str:
        value = values.value_of(leaf)
        thorough = f"not is_constant({variable}, {self._bind(leaf)})"
        if not values.is_constant(value, leaf):
            return thorough
        bound = self._bind(value)
        # `==` is not exact for NaN and for 0.0, which equals -0.0.
        if type(value) in (int, str) or (type(value) is float and abs(value) > 0):
            return f"type({variable}) is not {type(value).__name__} or {variable} != {bound}"
        return f"({variable} is not {bound} and {thorough})"

    def _size_at(self, site: Site) -> str:
        variable = self._variable_of[site.path]
        leaf = self._plan.leaves[site.path]
        if not isinstance(leaf, Tensor):
            return variable
        if site.path not in self._unpacked:
            self._unpacked.add(site.path)
            axes = (f"{variable}_{axis}" for axis in range(len(leaf.shape)))
            self._lines.append(f"{_tuple(axes)} = {variable}.shape")
        return f"{variable}_{site.axis}"

    def _find_dims(self) -> None:
        for dim, (source, *_) in self._plan.sources.items():
            size = self._size_at(source.site)
            if source.solution == SIZE:
                self._dims[dim] = size
            elif isinstance(source.solution, Polynomial):
                self._lines.append(f"{self._dims[dim]} = {self._bind(source.solution)}({size})")
            else:
                solution = render(substitute(source.solution, {**self._dims, SIZE: size}))
                self._lines.append(f"{self._dims[dim]} = {solution}")

    def _sizes(self) -> None:
        for site in self._plan.sites:
            if site.axis is None or site.path in self._unpacked:
                actual, expected = self._size_at(site), self._code(site.size)
                if actual != expected:
                    self._refuse_if(f"{actual} != {expected}")
        for path, leaf in self._plan.leaves.items():
            if not isinstance(leaf, Tensor):
                continue
            variable = self._variable_of[path]
            if path not in self._unpacked:
                self._refuse_if(f"{variable}.shape != {self._shape(leaf.shape)}")
            if self._plan.spec.strict and leaf.strides and "layout" not in self._ignore:
                strides = ("None" if s is None else self._code(s) for s in leaf.strides)
                self._refuse_if(f"not has_strides({variable}, {_tuple(strides)})")

    def _shape(self, shape: tuple[Expr, ...]) -> str:
        """Tensors of one shape share a tuple: comparing with it is quicker than unpacking."""
        if shape not in self._shapes:
            self._shapes[shape] = self._assign(_tuple(map(self._code, shape)))
        return self._shapes[shape]

    def _conditions(self) -> None:
        spec = self._plan.spec
        if "range" not in self._ignore:
            for dim, (low, high) in self._plan.ranges.items():
                limits = (("<", low), (">", high))
                tests = [f"{self._dims[dim]} {op} {n}" for op, n in limits if abs(n) < math.inf]
                if tests:
                    self._refuse_if(*tests)
        for condition in spec.conditions:
            if condition.code not in self._ignore:
                self._refuse_if(f"not ({self._code(condition.expr)})")
        for alias in () if "aliased" in self._ignore else spec.aliases:
            first, *others = (self._variable_of[path] for path in alias.paths)
            for other in others:
                self._refuse_if(f"not can_stand_for({first}, {other}, {self._bind(alias)})")


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
