"""Writing out the arguments that a call leaves out, or gives as an empty cache."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from exportkit._contract.check import matching
from exportkit._contract.check.explain_sizes import read_dims
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.check.spelling import children_of
from exportkit._contract.plan import Plan
from exportkit._contract.sample.assemble import build
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    Leaf,
    NamedArgument,
    NumberLeaf,
    Shorthand,
    SpecNode,
    TensorLeaf,
    argument_path,
    leaves,
)
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import UNDEFINED, evaluate


def optional_names(plan: Plan) -> set[str]:
    """The arguments that a call may leave out."""
    return {x.name for x in plan.spec.arguments if any(s.given is None for s in x.shorthands)}


def written_out(plan: Plan, library: ArrayLibrary, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with the full form of each shorthand where that can be made.

    A tensor that is added takes its dims from the rest of the call. Any other dim is 0.
    """
    found: dict[str, Any] = {}
    short: list[tuple[NamedArgument, Shorthand]] = []
    for argument in plan.spec.arguments:
        for shorthand in argument.shorthands:
            if (passed := _match(argument, shorthand, given, library)) is not None:
                found |= passed
                short.append((argument, shorthand))
                break
    if not short:
        return given
    dims: dict[str, int] = {}
    if not all(isinstance(x, ConstantLeaf) for _, x in leaves(tuple(each for each, _ in short))):
        for argument in plan.spec.arguments:
            if argument.name in given and all(argument is not each for each, _ in short):
                _gather(argument.value, given[argument.name], argument_path(argument.name), found)
        sized = {path: x for path, x in found.items() if _has_sizes(plan, library, path, x)}
        # `torch.tensor([])` stands for an empty tensor of any rank.
        found = {path: x for path, x in found.items() if path in sized or not _is_blank(x)}
        dims = dict.fromkeys(plan.ranges, 0) | read_dims(plan, sized)
    result = dict(given)
    for argument, shorthand in short:
        with suppress(UnsupportedError, *UNDEFINED):  # The check then reports what was given.
            values = {
                path: found[path] if path in found else _made(leaf, dims, shorthand, library)
                for path, leaf in leaves((argument,))
            }
            result[argument.name] = build(argument.value, argument_path(argument.name), values)
    return result


def _match(
    argument: NamedArgument, shorthand: Shorthand, given: dict[str, Any], library: ArrayLibrary
) -> dict[str, Any] | None:
    """The tensors in an argument by path, or None if it is not given as this shorthand."""
    if shorthand.given is None or argument.name not in given:
        return {} if shorthand.given is None and argument.name not in given else None
    values: dict[str, Any] = {}
    if not _gather(shorthand.given, given[argument.name], argument_path(argument.name), values):
        return None
    tensors, kept = {}, {path for path, x in leaves((argument,)) if isinstance(x, TensorLeaf)}
    for path, leaf in leaves((NamedArgument(argument.name, False, shorthand.given),)):
        if isinstance(leaf, ConstantLeaf):
            if not matching.is_constant(values[path], leaf):
                return None
        elif isinstance(values[path], library.array) and (path in kept or _is_blank(values[path])):
            tensors[path] = values[path]
        else:
            return None
    return tensors


def _gather(node: SpecNode, value: Any, path: str, into: dict[str, Any]) -> bool:
    """Note the value of each leaf by its path, and say whether all the containers fit."""
    if not isinstance(node, ContainerNode):
        into[path] = value
        return True
    children = children_of(node, value)
    triples = zip(node.keys, node.children, children or (), strict=False)
    fits = [_gather(child, item, node.path_to(path, key), into) for key, child, item in triples]
    return children is not None and all(fits)


def _has_sizes(plan: Plan, library: ArrayLibrary, path: str, value: Any) -> bool:
    leaf = plan.leaves.get(path)
    if isinstance(leaf, NumberLeaf):
        return type(value) is int
    if not isinstance(leaf, TensorLeaf) or not isinstance(value, library.array):
        return False
    array: Any = value
    return not getattr(array, "is_nested", False) and array.ndim == len(leaf.shape)


def _is_blank(value: Any) -> bool:
    return getattr(value, "ndim", None) == 1 and not len(value)


def _made(leaf: Leaf, dims: dict[str, int], shorthand: Shorthand, library: ArrayLibrary) -> Any:
    """The value of a leaf that the call does not give. Raises `ValueError` if there is none."""
    match leaf:
        case ConstantLeaf():
            return matching.constant_value(leaf)
        case NumberLeaf(size=size) if size is not None:
            return evaluate(size, dims)
        case TensorLeaf():
            shape = [evaluate(size, dims) for size in leaf.shape]
            if min(shape, default=0) >= 0 and (shorthand.fill is not None or 0 in shape):
                return library.filled(leaf, shape, shorthand.fill or 0)
    raise ValueError
