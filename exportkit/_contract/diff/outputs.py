"""Comparing what two contracts return, and which inputs they write."""

from __future__ import annotations

from collections.abc import Iterator

from exportkit._contract.diff.findings import Findings
from exportkit._contract.diff.result import UNDECIDED, Change
from exportkit._contract.diff.sizes import SizeComparison
from exportkit._contract.diff.structure import attributes_of, number_type
from exportkit._contract.spec import (
    FROM_DATA,
    ConstantLeaf,
    ContainerNode,
    Leaf,
    TensorLeaf,
    map_sizes,
    output_leaves,
    output_nodes,
)
from exportkit._contract.text import describe
from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import apply, render
from exportkit._text import because


def compare_outputs(sizes: SizeComparison) -> Iterator[Change]:
    """Report the breaking changes to the comparison's findings, and yield the compatible ones."""
    specs = {"old": sizes.source.spec, "new": sizes.target.spec}
    unknown = [age for age, spec in specs.items() if spec.outputs is None]
    for age in unknown:
        message = f"the {age} contract does not know its outputs; make it again from its program"
        sizes.findings.add(UNDECIDED, "output", message)
    if unknown:
        return
    old, new = map(output_leaves, specs.values())
    # Sizes that the new contract refuses have been reported, and it returns nothing for them.
    region = sizes.region.given(*sizes.broken)
    region = _compare_assumptions(sizes, region)
    _compare_needs_of_compilers(sizes, region)
    yield from _compare_containers(sizes)
    for path, leaf in old.items():
        after = describe(new[path]) if path in new else "gone"
        message = sizes.findings.changed("", describe(leaf), after)
        if path not in new or not _is_same_kind(leaf, new[path]):
            sizes.findings.add("output", path, _with_place(message, leaf, new.get(path)))
        elif not _compare_shapes(sizes, region, path, leaf, new[path], message):
            yield Change(kind="output", path=path, breaking=False, message=message)
    for path in (path for path in new if path not in old):
        yield Change(
            kind="output", path=path, breaking=False, message=f"{describe(new[path])} is new"
        )


def _compare_assumptions(sizes: SizeComparison, region: SizeRegion) -> SizeRegion:
    """Report sizes at which only one side knows its shapes. Return those at which both do."""
    old = [each.expr for each in sizes.source.spec.assumptions]
    translated = (sizes.translated(each.expr) for each in sizes.target.spec.assumptions)
    new = [test for test in translated if test is not None]
    for age, tests, others in (("old", old, new), ("new", new, old)):
        for test in tests:
            if not region.given(*others).implies(test):
                message = (
                    f"the {age} contract knows its shapes only if {render(test)}, as its model "
                    "squeezes or slices that axis; try those sizes, or restrict them"
                )
                sizes.findings.add(UNDECIDED, "output", message)
    return region.given(*old, *new)


def _compare_needs_of_compilers(sizes: SizeComparison, region: SizeRegion) -> None:
    """A contract does not say which runtime serves it, so a new need may or may not break calls."""
    region = region.given(*(each.expr for each in sizes.source.spec.compiler_assumptions))
    for need in sizes.target.spec.compiler_assumptions:
        if (test := sizes.translated(need.expr)) is not None and not region.implies(test):
            message = (
                f"on a compiled runtime, calls now need {render(need.expr)}{because(need.reason)}; "
                "if none serves such calls, restrict the old contract to that"
            )
            sizes.findings.add(UNDECIDED, "", message)


def _compare_containers(sizes: SizeComparison) -> Iterator[Change]:
    """The paths of the leaves do not show all the ways in which a caller can reach them."""
    old, new = (dict(output_nodes(plan.spec)) for plan in (sizes.source, sizes.target))
    findings = sizes.findings
    for path, before in old.items():
        if not isinstance(before, ContainerNode):
            continue
        after = new.get(path)
        message = findings.changed("", describe(before), describe(after) if after else "gone")
        if not isinstance(after, ContainerNode):
            if not before.children:  # Otherwise its leaves are reported.
                findings.add("output", path, message)
        elif before.kind != after.kind and (before.kind, after.kind) != ("mapping", "custom"):
            findings.add("output", path, message)
        elif before.kind in ("record", "custom"):
            _compare_classes(findings, path, before, after)
        elif before.kind == "sequence" and len(before.keys) < len(after.keys):
            message += "; a caller that unpacks it must change"
            yield Change(kind="output", path=path, breaking=False, message=message)


def _compare_classes(findings: Findings, path: str, old: ContainerNode, new: ContainerNode) -> None:
    """A named tuple, or an output of transformers, is read by position as well as by name."""
    places = {key: place for place, key in enumerate(new.keys)}
    for place, key in enumerate(old.keys):
        if places.get(key, place) != place:
            message = findings.changed("its position", place, places[key])
            findings.add("output", old.path_to(path, key), message)
    if old.type != new.type:
        message = findings.changed("its class", old.type, new.type)
        findings.add(UNDECIDED, path, f"{message}, which callers may not be able to use alike")
    elif old.context != new.context and old.keys == new.keys:
        findings.add(UNDECIDED, path, "its keys or settings have changed")


def compare_mutations(sizes: SizeComparison) -> None:
    """A caller relies on a write to its tensor, as to a cache, and equally on there being none."""
    old, new = sizes.source.spec.mutated_inputs, sizes.target.spec.mutated_inputs
    if old is not None and new is not None:
        before, after = set(old), set(new)
        for new_path, (path, _) in sizes.pairs.items():
            if (path in before) != (new_path in after):
                message = f"a call {'no longer' if path in before else 'now'} writes to it"
                sizes.findings.add("mutation", path, message)


def _is_same_kind(old: Leaf, new: Leaf) -> bool:
    if isinstance(old, TensorLeaf) and isinstance(new, TensorLeaf):
        return attributes_of(old) == attributes_of(new) and len(old.shape) == len(new.shape)
    if isinstance(old, ConstantLeaf) and isinstance(new, ConstantLeaf) and old.text == new.text:
        return True
    return old == new or (number_type(old) is not None and number_type(old) == number_type(new))


def _with_place(message: str, old: Leaf, new: Leaf | None) -> str:
    """`f32[2]` does not show a change of device or layout."""
    if not (isinstance(old, TensorLeaf) and isinstance(new, TensorLeaf)):
        return message
    before, after = attributes_of(old), attributes_of(new)
    moved = (name for name in ("device", "layout") if before[name] != after[name])
    return message + "".join(f", with the {x} {after[x]} for {before[x]}" for x in moved)


def _compare_shapes(
    sizes: SizeComparison, region: SizeRegion, path: str, old: Leaf, new: Leaf, message: str
) -> bool:
    """Report a shape that differs. False if the outputs differ in a way that breaks no caller."""
    if not (isinstance(old, TensorLeaf) and isinstance(new, TensorLeaf)):
        return old == map_sizes(new, lambda size: sizes.translated(size) or size)
    for before, after in zip(old.shape, new.shape, strict=True):
        if before == FROM_DATA:
            continue
        if after == FROM_DATA:
            sizes.findings.add("output", path, message)
        elif (size := sizes.translated(after)) is not None:
            sizes.require(apply("==", before, size), "output", path, message, region)
    return old.shape.count(FROM_DATA) <= new.shape.count(FROM_DATA)
