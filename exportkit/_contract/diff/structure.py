"""Comparing two contracts' inputs in all but their sizes: arguments, containers, types, options."""

from __future__ import annotations

from collections.abc import Hashable

from exportkit._contract.diff.findings import SHAPE_OF_CALL, Findings
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    Leaf,
    NamedArgument,
    NumberLeaf,
    Spec,
    SpecNode,
    TensorLeaf,
    argument_path,
    key_text,
    positional_order,
)
from exportkit._contract.text import describe
from exportkit._text import counted, listed

Pairs = dict[str, tuple[str, Leaf]]
"""For each path of the target, the path and the leaf of the source that a call passes there."""


def compare_structure(source: Spec, target: Spec, findings: Findings) -> Pairs:
    """Report the differences, and return the leaves whose sizes can be compared."""
    comparison = _Structure(source, target, findings)
    comparison.arguments()
    comparison.aliases()
    for code in sorted((source.ignore - target.ignore) & (SHAPE_OF_CALL - {"type", "rank"})):
        comparison.no_longer_ignored(code, "")
    return comparison.pairs


def attributes_of(leaf: TensorLeaf) -> dict[str, str]:
    """A tensor on `cpu:0` is on the CPU, though `cuda:1` is not `cuda:0`."""
    kind = leaf.device.partition(":")[0]
    device = kind if kind in ("cpu", "meta") else leaf.device
    return {"dtype": leaf.dtype, "device": device, "layout": leaf.layout}


def number_type(leaf: SpecNode) -> str | None:
    """`int`, `float` or `bool` for a number, whether it is a constant or not."""
    if isinstance(leaf, ConstantLeaf):
        if leaf.text.removeprefix("-").isdecimal():
            return "int"
        is_float = leaf.text.startswith('{"float"')
        return "bool" if leaf.text in ("true", "false") else "float" if is_float else None
    return leaf.type if isinstance(leaf, NumberLeaf) else None


class _Structure:
    def __init__(self, source: Spec, target: Spec, findings: Findings) -> None:
        self._source, self._target, self._findings = source, target, findings
        self._reported: set[str] = set()
        self.pairs: Pairs = {}

    def _changed(self, code: str, path: str, subject: str, given: object, wanted: object) -> None:
        self._findings.add(code, path, self._findings.changed(subject, given, wanted))

    def no_longer_ignored(self, code: str, path: str) -> None:
        if code in self._source.ignore - self._target.ignore - self._reported:
            self._reported.add(code)
            self._changed(code, path, f"the code {code}", "ignored", "checked")

    def arguments(self) -> None:
        """`check` needs each spelled as before, and `bind` needs its name and its position."""
        given = {argument.name: argument for argument in self._source.arguments}
        wanted = {argument.name: argument for argument in self._target.arguments}
        order, new_order = positional_order(self._source), positional_order(self._target)
        places = {name: place for place, name in enumerate(new_order)}
        for place, name in enumerate(order):
            other = new_order[place] if place < len(new_order) else None
            if name not in given:
                continue
            if name not in wanted and other in wanted and other not in given:
                path = argument_path(name)
                self._changed("signature", path, "its name", name, other)
                self._node(
                    given.pop(name).value, wanted.pop(other).value, path, argument_path(other)
                )
            elif name in wanted and name in places and places[name] != place:
                self._changed("signature", argument_path(name), "its position", place, places[name])
            elif name in wanted and name not in places and given[name].keyword:
                self._lost_position(name, place)
        for name in given | wanted:
            self._argument(argument_path(name), given.get(name), wanted.get(name))

    def _lost_position(self, name: str, place: int) -> None:
        """An archive from stock torch does not say where a keyword argument stands."""
        if self._target.positional_names:
            self._changed("signature", argument_path(name), "its position", place, "none")

    def _argument(
        self, path: str, given: NamedArgument | None, wanted: NamedArgument | None
    ) -> None:
        if given is None or wanted is None:
            self._absent(
                "signature", path, *(None if x is None else x.value for x in (given, wanted))
            )
            return
        if given.keyword != wanted.keyword:
            ways = (f"passed by {'keyword' if x.keyword else 'position'}" for x in (given, wanted))
            self._changed("signature", path, "", *ways)
        for lost in (each for each in given.shorthands if each not in wanted.shorthands):
            old = "optional" if lost.given is None else f"also a short {describe(lost.given)}"
            self._changed("signature", path, "", old, "required in full")
        self._node(given.value, wanted.value, path, path)

    def _absent(self, code: str, path: str, *sides: SpecNode | None) -> None:
        texts = ("no input" if x is None else f"a required {describe(x)}" for x in sides)
        self._changed(code, path, "", *texts)

    def _node(self, given: SpecNode, wanted: SpecNode, path: str, new_path: str) -> None:
        if isinstance(given, ContainerNode) and isinstance(wanted, ContainerNode):
            self._container(given, wanted, path, new_path)
        elif isinstance(given, ContainerNode) or isinstance(wanted, ContainerNode):
            code = "structure" if isinstance(wanted, ContainerNode) else _code_of(wanted)
            self._changed(code, path, "", describe(given), describe(wanted))
        elif self._leaf(given, wanted, path):
            self.pairs[new_path] = path, given

    def _container(
        self, given: ContainerNode, wanted: ContainerNode, path: str, new_path: str
    ) -> None:
        if (given.kind, given.type) != (wanted.kind, wanted.type):
            texts = [describe(given), describe(wanted)]
            texts = texts if texts[0] != texts[1] else [given.type, wanted.type]
            self._changed("structure", path, "", *texts)
            return
        keys: tuple[Hashable, ...] = given.keys
        if given.kind in ("sequence", "custom"):  # Their children are matched by position.
            keys = (*wanted.keys, *[None] * len(keys))[: len(keys)]
            if len(keys) != len(wanted.keys):
                self._changed("structure", path, "its length", len(keys), len(wanted.keys))
            elif given.context != wanted.context:
                self._findings.add("structure", path, "its keys or settings have changed")
        else:
            self._keys(given, wanted, path)
        children = dict(zip(wanted.keys, wanted.children, strict=True))
        for key, own_key, child in zip(keys, given.keys, given.children, strict=True):
            if key in children:
                paths = given.path_to(path, own_key), wanted.path_to(new_path, key)
                self._node(child, children[key], *paths)

    def _keys(self, given: ContainerNode, wanted: ContainerNode, path: str) -> None:
        old, new = (dict(zip(x.keys, x.children, strict=True)) for x in (given, wanted))
        for key in old | new:
            if key not in old or key not in new:
                self._absent("structure", given.path_to(path, key), old.get(key), new.get(key))
        if self._target.strict and given.kind == "mapping" and old.keys() == new.keys():
            orders = [listed(map(key_text, node.keys)) for node in (given, wanted)]
            if len(old) > 1 and not (self._source.strict and given.keys == wanted.keys):
                before = orders[0] if self._source.strict else "free"
                self._changed("structure", path, "the order of its keys", before, orders[1])

    def _leaf(self, given: Leaf, wanted: Leaf, path: str) -> bool:
        """Whether both have sizes that can be compared."""
        self.no_longer_ignored(_code_of(wanted), path)
        if isinstance(given, TensorLeaf) and isinstance(wanted, TensorLeaf):
            return self._tensor(given, wanted, path)
        is_any_value = isinstance(given, ConstantLeaf) and "value" in self._source.ignore
        if is_any_value and not isinstance(wanted, ConstantLeaf):
            self._changed("type", path, "", "any value", describe(wanted))
            return False
        has_size = not isinstance(given, NumberLeaf) or given.size is not None
        if number_type(given) == number_type(wanted) == "int" and has_size:
            return True
        is_free = isinstance(wanted, NumberLeaf) and wanted.size is None
        is_taken = is_free and number_type(given) == number_type(wanted)
        if not is_taken and _without_flags(given) != _without_flags(wanted):
            self._changed(_code_of(wanted), path, "", describe(given), describe(wanted))
        return False

    def _tensor(self, given: TensorLeaf, wanted: TensorLeaf, path: str) -> bool:
        old, new = attributes_of(given), attributes_of(wanted)
        self.no_longer_ignored("rank", path)
        for name in old:
            self.no_longer_ignored(name, path)
            if old[name] != new[name]:
                self._changed(name, path, f"its {name}", old[name], new[name])
        if len(given.shape) != len(wanted.shape):
            axes = (
                f"{describe(x)} with {counted(len(x.shape), 'axis', 'axes')}"
                for x in (given, wanted)
            )
            self._changed("rank", path, "", *axes)
        return len(given.shape) == len(wanted.shape)

    def aliases(self) -> None:
        known = () if "aliased" in self._source.ignore else self._source.aliases
        for alias in self._target.aliases:
            paths = [self.pairs[path][0] if path in self.pairs else path for path in alias.paths]
            if not any(set(paths) <= set(x.paths) and x.mutated >= alias.mutated for x in known):
                need = f"{listed(paths)} to be {'one tensor' if alias.mutated else 'equal'}"
                self._findings.add("aliased", paths[-1], self._findings.needs(need))


def _code_of(leaf: Leaf) -> str:
    """The code with which a value of another kind is refused."""
    return "value" if isinstance(leaf, ConstantLeaf) else "type"


def _without_flags(leaf: Leaf) -> object:
    return leaf.text if isinstance(leaf, ConstantLeaf) else leaf
