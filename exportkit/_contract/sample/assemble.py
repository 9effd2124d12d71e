"""Putting a call together from a spec and a value for each leaf."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from exportkit._contract.check import classes
from exportkit._contract.check.spelling import BUILDERS, Call
from exportkit._contract.spec import ContainerNode, Spec, SpecNode, Unsaved, argument_path
from exportkit._errors import UnsupportedError
from exportkit._formats import constants


def assemble(spec: Spec, values: Mapping[str, Any]) -> Call:
    """The call that has these values at these paths, spelled as the program was exported.

    Raises:
        UnsupportedError: The class of a container is not defined in this process.
    """
    built = [(x, build(x.value, argument_path(x.name), values)) for x in spec.arguments]
    args = tuple(value for argument, value in built if not argument.keyword)
    return args, {argument.name: value for argument, value in built if argument.keyword}


def build(node: SpecNode, path: str, values: Mapping[str, Any]) -> Any:
    """The container or leaf at a path."""
    if not isinstance(node, ContainerNode):
        return values[path]
    pairs = zip(node.keys, node.children, strict=True)
    return _close(node, [build(x, node.path_to(path, key), values) for key, x in pairs], path)


def _close(node: ContainerNode, children: list[Any], path: str) -> Any:
    if (close := closer(node)) is None:
        raise UnsupportedError(
            f"cannot make {path}, as no class is registered as {node.type}; import the module "
            "that defines it"
        )
    return close(children)


def closer(node: ContainerNode) -> Callable[[list[Any]], Any] | None:
    """Makes the container from its children. None if its class is not defined in this process."""
    if node.kind in ("sequence", "mapping"):
        build: Callable[[Any], Any] = BUILDERS[node.type]
        return build if node.kind == "sequence" else lambda x: build(zip(node.keys, x, strict=True))
    cls = classes.node_class(node.type) or _named_tuple(node)
    if cls is None:
        return None
    if node.kind == "custom":
        return partial(classes.registry().close_node, cls, context=_context(cls, node))
    return lambda children: classes.build_record(cls, dict(zip(node.keys, children, strict=True)))


def _named_tuple(node: ContainerNode) -> type | None:
    """Named tuples are pytree nodes without being registered."""
    named = (cls for cls in _subclasses(tuple) if classes.type_name(cls) == node.type)
    return next((cls for cls in named if getattr(cls, "_fields", None) == node.keys), None)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in reversed(direct):
        yield subclass
        yield from _subclasses(subclass)


def _context(cls: type, node: ContainerNode) -> Any:
    if isinstance(node.context, Unsaved):
        return node.context.value
    return classes.registry().loaded_context(
        cls,
        json.loads(node.context or "null"),
        lambda enum, member: constants.decode({"enum": enum, "member": member}),
    )
