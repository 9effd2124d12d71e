"""The spec of a pytree node, from what torch saves of it. Shared by both readers."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from exportkit._contract.spec import ConstantLeaf, ContainerNode, NamedArgument, SpecNode
from exportkit._errors import UnsupportedError
from exportkit._formats.constants import describe
from exportkit._formats.layout import read_saved
from exportkit._formats.type_names import CONSTANT


def sequence(type_name: str, children: tuple[SpecNode, ...]) -> ContainerNode:
    return ContainerNode("sequence", type_name, tuple(range(len(children))), children)


def mapping(
    type_name: str, keys: Iterable[Hashable], children: tuple[SpecNode, ...]
) -> ContainerNode:
    return ContainerNode("mapping", type_name, tuple(keys), children)


def saved_key(key: Any) -> Hashable:
    """Saving a program turns a key that is a tuple into a list."""
    restored: Hashable = tuple(map(saved_key, key)) if isinstance(key, list) else key
    return restored


def record(
    type_name: str, fields: Iterable[Hashable], children: tuple[SpecNode, ...]
) -> ContainerNode:
    return ContainerNode("record", type_name, tuple(fields), children, attributes=True)


def registered(type_name: str, context: Any, children: tuple[SpecNode, ...]) -> SpecNode:
    """A dataclass or another registered class, given the context that torch saves for it."""
    if type_name == CONSTANT:
        describe(context)  # Raises if the value is malformed.
        return ConstantLeaf(json.dumps(context), static=True)
    layout = read_saved(context)
    if layout is not None and len(layout.children) == len(children):
        nodes = dict(zip(layout.children, children, strict=True))
        nodes |= {
            name: ConstantLeaf(json.dumps(x), static=True) for name, x in layout.values.items()
        }
        return record(type_name, layout.fields, tuple(nodes[name] for name in layout.fields))
    node = replace(sequence(type_name, children), kind="custom", context=json.dumps(context))
    return replace(node, keys=_listed_keys(context, len(children)) or node.keys)


def _listed_keys(context: Any, count: int) -> tuple[str, ...] | None:
    """Classes that act as mappings, such as those of transformers, save a list of their keys.

    A `DynamicCache` saves that list and then its settings.
    """
    try:
        keys = json.loads(context)
    except (TypeError, ValueError):
        return None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]
    if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        return tuple(keys) if len(set(keys)) == len(keys) == count else None
    return None


def arguments_of(call: SpecNode, names: Iterable[str] | None) -> tuple[NamedArgument, ...]:
    """The arguments in the pair `(args, kwargs)` at the root of a program's inputs."""
    match call:
        case ContainerNode(
            children=(ContainerNode("sequence") as args, ContainerNode("mapping") as kwargs)
        ):
            given = list(names or ())
            given += [f"arg_{index}" for index in range(len(given), len(args.children))]
            positional = zip(given, args.children, strict=False)
            keywords = zip(kwargs.keys, kwargs.children, strict=True)
            arguments = (
                *(NamedArgument(name, False, value) for name, value in positional),
                *(NamedArgument(str(name), True, value) for name, value in keywords),
            )
            if shared := set(given[: len(args.children)]).intersection(kwargs.keys):
                raise UnsupportedError(
                    f"the program calls two of its arguments {min(shared)}; rename the keyword"
                )
            return arguments
    raise UnsupportedError(
        "the program does not record how it is called; make it with torch.export.export"
    )
