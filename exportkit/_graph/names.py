"""Making names that are safe in a graph's generated code, and giving them to placeholders.

Each node becomes a variable of that code. A name is safe if it is an ASCII identifier that is no
keyword, and that hides no builtin and no global which the code reads, such as `torch`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of
from exportkit._torch.fx.codegen import is_reserved, set_name_
from exportkit._torch.spellings import UNRESERVED_NAMES

_Key = TypeVar("_Key")


def is_safe_name(name: str) -> bool:
    """Whether a variable of the generated code can have this name."""
    return name.isascii() and name.isidentifier() and not _is_shadowing(name)


def identifier(text: str) -> str:
    """`text` as an ASCII identifier, which may still be a keyword or in use."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    name = re.sub(r"^__+", "_", name)  # Python would mangle such a name inside a class.
    return name if name[:1].isidentifier() else f"_{name}"


def numbered_names(wanted: str) -> Iterator[str]:
    """The names to try for `wanted`, without end: `x`, then `x_1`, `x_2` and so on."""
    base = identifier(wanted)
    yield base
    yield from (identifier(f"{base}_{number}") for number in itertools.count(1))


class Namespace:
    """Hands out safe names, each only once, in constant amortized time."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._untried: dict[str, Iterator[str]] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` as an identifier, with `_1`, `_2` and so on if it is reserved or taken."""
        name = identifier(wanted)
        if not self._is_free(name):
            untried = self._untried.setdefault(name, numbered_names(name))
            name = next(filter(self._is_free, untried))
        self._taken.add(name)
        return name

    def claim_all(self, wishes: Mapping[_Key, str]) -> dict[_Key, str]:
        """Claim a name for each key. Free names go first, so that no suffixed name takes one."""
        names = {}
        for key, wish in wishes.items():
            if is_safe_name(wish) and wish not in self._taken:
                names[key] = self.claim(wish)
        return {key: names.get(key) or self.claim(wish) for key, wish in wishes.items()}

    def _is_free(self, name: str) -> bool:
        return name not in self._taken and not _is_shadowing(name)


def _is_shadowing(name: str) -> bool:
    return name in UNRESERVED_NAMES or is_reserved(name)


def rename_placeholders_(
    module: GraphModule, wanted: Mapping[Node, str], *, first: Collection[Node] = ()
) -> dict[str, str]:
    """Give placeholders the `wanted` names, and name those of bodies after their operands.

    A wanted name that is unsafe or taken gets a suffix. If two placeholders want one name, those in
    `first` win, and then the earlier one. Any other node is renamed only if its name is unsafe or a
    placeholder takes it.

    Returns:
        A map from the old to the new name of every node in the module's own graph.
    """
    renamed = _rename_nodes_(module, wanted, first)
    name_bodies_(module)
    return renamed


def name_bodies_(root: GraphModule) -> None:
    """Name the placeholders of every body under `root` after the operands of its first caller."""
    modules, seen = [root], {root}
    for module in modules:
        for node in module.graph.nodes:
            for body in bodies_of(node):
                if body.module not in seen:
                    seen.add(body.module)
                    modules.append(body.module)
                    feeds = body.feeds.items()
                    _rename_nodes_(
                        body.module, {p: o.name for p, o in feeds if isinstance(o, Node)}, ()
                    )


def _rename_nodes_(
    module: GraphModule, wanted: Mapping[Node, str], first: Collection[Node]
) -> dict[str, str]:
    namespace = Namespace()
    others = {node: node.name for node in module.graph.nodes if node not in wanted}
    names: dict[Node, str] = {}
    for wishes in ({node: wanted[node] for node in (*first, *wanted)}, others):
        names |= namespace.claim_all(wishes)
    renamed = {node.name: name for node, name in names.items()}
    for node, name in names.items():
        set_name_(node, name)
        if node.op == "placeholder":
            node.target = name
    module.recompile()
    return renamed
