"""Reading torch's guard strings, such as `L['x'].size()[0] % 4 == 0`, in terms of the dims."""

from __future__ import annotations

import ast
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    NamedArgument,
    NumberLeaf,
    SpecNode,
    TensorLeaf,
    is_graph_input,
    leaves,
)
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Expr, Op, symbols
from exportkit._symbolic.parse import Parser
from exportkit._torch.spellings import DENSITY_TESTS, FLAT_INPUTS, MEMORY_STEPS, argument_readings

InnerShapes: TypeAlias = Mapping[tuple[Hashable, ...], tuple[Expr, ...]]
"""(An input's index, the attributes that lead to a tensor inside it) -> that tensor's shape."""


class GuardReader:
    """Reads the guards of a program with these arguments.

    A fact about the example's memory, such as a stride or the size of the tensor that it was
    sliced from, becomes a symbol that no input has. So does the size of a tensor inside a wrapper
    subclass, unless `inner_shapes` gives it in terms of the wrapper's own sizes.
    """

    def __init__(self, arguments: tuple[NamedArgument, ...], inner_shapes: InnerShapes) -> None:
        self._inner_shapes = inner_shapes
        self._hidden: set[str] = set()
        self._named = {argument.name: argument.value for argument in arguments}
        self._flat = [leaf for _, leaf in leaves(arguments) if is_graph_input(leaf)]
        self._positional = [argument.name for argument in arguments if not argument.keyword]
        self._parser = Parser(self._resolve)
        self._unspellable = {repr(k): k for a in arguments for k in _unspellable_keys(a.value)}

    def read(self, guard: str) -> Expr:
        for text in self._unspellable:
            guard = guard.replace(f"[{text}]", f"[{text!r},]")
        test = self._parser.parse(guard)
        match test:
            case Op("==", (str(), str())):  # A wrapper keeps its inner tensors in step itself.
                return test
        if hidden := self._hidden.intersection(symbols(test)):
            raise UnsupportedError(
                f"the program needs {guard}, but {min(hidden)} lies inside a tensor subclass, "
                "where a contract cannot check it; test the size of the input itself in the model"
            )
        return test

    def _resolve(self, syntax: ast.expr) -> Expr | None:
        match syntax:
            case ast.Call(ast.Name(function)) if function in DENSITY_TESTS:
                return ast.unparse(syntax)
        steps = _steps(syntax)
        if not steps:
            return None
        steps = [self._key(step) for step in steps]
        for node, rest in self._roots(steps):
            match _descend(node, rest):
                case TensorLeaf(shape=shape), ["size" | "shape", int(axis)] if (
                    0 <= axis < len(shape)
                ):
                    return shape[axis]
                case TensorLeaf(), [*inner] if any(step in MEMORY_STEPS for step in inner):
                    return ast.unparse(syntax)
                case TensorLeaf() as wrapper, [*inner, "size" | "shape", int(axis)] if inner:
                    return self._inner_size(wrapper, tuple(inner), axis, ast.unparse(syntax))
                case ContainerNode(kind="custom", type=name), [_, *_]:
                    raise ValueError(
                        f"the names of the children of {name} are not known; "
                        "use the contract of the live program, which to_json stores"
                    )
                case NumberLeaf(size=size), []:
                    return size
                case ConstantLeaf(text), [] if isinstance(value := json.loads(text), int):
                    return value
        raise ValueError(f"{ast.unparse(syntax)} is not a size of one of the program's inputs")

    def _inner_size(
        self, wrapper: TensorLeaf, attributes: tuple[Hashable, ...], axis: int, text: str
    ) -> Expr:
        index = next(index for index, leaf in enumerate(self._flat) if leaf is wrapper)
        shape = self._inner_shapes.get((index, *attributes), ())
        outer = {name for size in wrapper.shape for name in symbols(size)}
        if 0 <= axis < len(shape) and outer.issuperset(symbols(shape[axis])):
            return shape[axis]
        self._hidden.add(text)
        return text

    def _key(self, step: Hashable) -> Hashable:
        """The key that `read` has put in quotes, or else the step as it is."""
        match step:
            case (str(text),):
                return self._unspellable.get(text, step)
        return step

    def _roots(self, steps: list[Hashable]) -> list[tuple[SpecNode, list[Hashable]]]:
        """The arguments that the steps may start at, for each way in which torch names one."""
        readings = argument_readings(steps, self._positional)
        roots = [(self._named[name], steps[n:]) for name, n in readings if name in self._named]
        match steps:
            case [name, int(index), *rest] if name == FLAT_INPUTS and 0 <= index < len(self._flat):
                roots.append((self._flat[index], rest))
        return roots


def _unspellable_keys(node: SpecNode) -> Iterator[Hashable]:
    """The keys that torch does not write as literals, such as `<Color.RED: 1>`."""
    if isinstance(node, ContainerNode):
        yield from (key for key in map(node.label, node.keys) if type(key) not in (str, int))
        for child in node.children:
            yield from _unspellable_keys(child)


class _Attribute(str):
    """A step that is written `.name`."""


def _steps(syntax: ast.expr) -> list[Hashable] | None:
    """`L['a'].b.size()[0]` as `['a', 'b', 'size', 0]`; None if it does not start at `L`."""
    keys: list[ast.expr] = []
    while True:
        match syntax:
            case ast.Name("L"):
                return [ast.literal_eval(key) for key in reversed(keys)]
            case ast.Subscript(parent, key):
                keys.append(key)
            case ast.Attribute(parent, name):
                keys.append(ast.Constant(_Attribute(name)))
            case ast.Call(parent, [], []):
                pass
            case _:
                return None
        syntax = parent


def _descend(node: SpecNode, steps: list[Hashable]) -> tuple[SpecNode, list[Hashable]]:
    while isinstance(node, ContainerNode) and steps:
        # A mapping may have an item and an attribute of one name. Its items come first.
        keys = [key for key in node.keys if node.label(key) == steps[0]]
        if not keys:
            break
        key = keys[-1] if isinstance(steps[0], _Attribute) else keys[0]
        node, steps = node.children[node.keys.index(key)], steps[1:]
    return node, steps
