"""Putting a call together from a spec and a value for each leaf."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from exportkit._contract.check.spelling import BUILDERS, Call
from exportkit._contract.spec import ContainerNode, Spec, SpecNode, Unsaved, argument_path
from exportkit._errors import UnsupportedError
from exportkit._formats import constants
from exportkit._torch.trees.nodes import close_node, loaded_context, node_class, type_name


def assemble(spec: Spec, values: Mapping[str, Any]) -> Call:
    """The call that has these values at these paths, spelled as the program was exported.

    Raises:
        UnsupportedError: The class of a container is not defined in this process.
    """

    def build(node: SpecNode, path: str) -> Any:
        if not isinstance(node, ContainerNode):
            return values[path]
        pairs = zip(node.keys, node.children, strict=True)
        return _close(node, [build(child, node.path_to(path, key)) for key, child in pairs], path)

    built = [(each, build(each.value, argument_path(each.name))) for each in spec.arguments]
    args = tuple(value for argument, value in built if not argument.keyword)
    return args, {argument.name: value for argument, value in built if argument.keyword}


def _close(node: ContainerNode, children: list[Any], path: str) -> Any:
    if node.kind == "sequence":
        return BUILDERS[node.type](children)
    if node.kind == "mapping":
        return BUILDERS[node.type](zip(node.keys, children, strict=True))
    cls = node_class(node.type) or _named_tuple(node)
    if cls is None:
        raise UnsupportedError(
            f"cannot make {path}, as no class is registered as {node.type}; import the module "
            "that defines it"
        )
    if node.kind == "custom":
        return close_node(cls, children, _context(cls, node))
    if issubclass(cls, tuple):
        return tuple.__new__(cls, children)
    # `__init__` could change the values, or refuse random ones.
    record: object = object.__new__(cls)
    for name, child in zip(node.keys, children, strict=True):
        object.__setattr__(record, str(name), child)
    return record


def _named_tuple(node: ContainerNode) -> type | None:
    """Named tuples are pytree nodes without being registered."""
    classes = (cls for cls in _subclasses(tuple) if type_name(cls) == node.type)
    return next((cls for cls in classes if getattr(cls, "_fields", None) == node.keys), None)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in reversed(direct):
        yield subclass
        yield from _subclasses(subclass)


def _context(cls: type, node: ContainerNode) -> Any:
    if isinstance(node.context, Unsaved):
        return node.context.value
    return loaded_context(
        cls,
        json.loads(node.context or "null"),
        lambda enum, member: constants.decode({"enum": enum, "member": member}),
    )
