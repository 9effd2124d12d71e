"""Names that are safe in a graph's generated code, and giving them to placeholders."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of
from exportkit._torch.codegen import is_reserved, set_name_
from exportkit._torch.spellings import UNRESERVED_NAMES

_Key = TypeVar("_Key")


def is_safe_name(name: str) -> bool:
    """Whether generated code can have a variable of this name, and shadow nothing."""
    return name.isascii() and name.isidentifier() and not _is_shadowing(name)


def identifier(text: str) -> str:
    """`text` as an ASCII identifier, which may still be a keyword or in use."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    name = re.sub(r"^__+", "_", name)  # Python would mangle such a name inside a class.
    return name if name[:1].isidentifier() else f"_{name}"


class Namespace:
    """Hands out usable names, each once, in constant amortized time."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` as an identifier, with `_1`, `_2` and so on if it is reserved or taken."""
        name = base = identifier(wanted)
        while name in self._taken or _is_shadowing(name):
            self._counts[base] = self._counts.get(base, 0) + 1
            name = identifier(f"{base}_{self._counts[base]}")
        self._taken.add(name)
        return name

    def claim_all(self, wishes: Mapping[_Key, str]) -> dict[_Key, str]:
        """Claim many. Free names go first, so that a made-up suffix never displaces one."""
        names = {}
        for key, wish in wishes.items():
            if is_safe_name(wish) and wish not in self._taken:
                names[key] = self.claim(wish)
        return {key: names.get(key) or self.claim(wish) for key, wish in wishes.items()}


def _is_shadowing(name: str) -> bool:
    return name in UNRESERVED_NAMES or is_reserved(name)


def rename_placeholders_(
    module: GraphModule, wanted: Mapping[Node, str], *, first: Collection[Node] = ()
) -> dict[str, str]:
    """Name placeholders as near to `wanted` as can be, and those of bodies after their operands.

    Another node is renamed only if its name is unusable or a placeholder takes it. The `first`
    placeholders win a contested name, and then the earlier ones.

    Returns:
        The new name for the old name of every node of the module's own graph.
    """
    renamed = _rename_(module, wanted, first)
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
                    _rename_(body.module, {p: o.name for p, o in feeds if isinstance(o, Node)}, ())


def _rename_(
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
