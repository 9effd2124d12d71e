"""A partitioned program does what the model does, with as few parts as there can be."""

from itertools import product

import torch
from hypothesis import event, example, given
from hypothesis import strategies as st

import exportkit as ek
from tests.partition.support import calls, linked
from tests.program.snapshots import snapshot
from tests.support.generated import Recipe, Step, assert_same_calls, recipes
from tests.support.programs import assert_sound, module_of
from tests.support.properties import examples
from tests.support.sources import FORMS, assert_as_sound_as, decomposes_faithfully, program_of
from tests.support.steps import CONTROL_FLOW, OUT_WRITES, RANDOM, VIEWS, WRITES

# Grouping moves nodes past one another, so half of the programs have little but effects.
RECIPES = recipes(size=(2, 6)) | recipes(
    [*WRITES, *OUT_WRITES, *VIEWS, *RANDOM, *CONTROL_FLOW, "training norm", "nonzero"], size=(3, 7)
)
PLACES = st.lists(st.integers(0, 199), min_size=1, max_size=6)


@examples(1)
@given(recipe=RECIPES, form=FORMS, places=PLACES, checked=st.integers(0, 5))
@example(
    recipe=Recipe(tuple(map(Step, ["add_", "noise", "cond", "gaps", "relu_"])), (1, 3), "plus one"),
    form="exported",
    places=[5, 13],
    checked=9,
)
def test_a_partition_does_what_the_model_does(recipe, form, places, checked):
    program = program_of(recipe, form)
    before, nodes = snapshot(program), calls(program)
    declined = {nodes[place % len(nodes)] for place in places if nodes}
    result = ek.partition(program, lambda node: node not in declined)
    event(f"{min(len(result.parts), 4)} parts")
    assert_same_calls(linked(result), recipe.model(), recipe)
    listed = {name for entry in result.unsupported for name in entry.nodes}
    top = {node.name for node in declined if node.graph is program.graph}
    assert top <= listed <= {node.name for node in result.program.graph.nodes}
    for part in result.parts:
        assert top.isdisjoint(n.name for n in part.graph.nodes if n.op == "call_function")
        assert not any(state.mutated for state in ek.named_state(part).values())
    assert_same_calls(result.program.module(), recipe.model(), recipe)
    assert snapshot(program) == before
    if checked <= len(result.parts) and decomposes_faithfully(recipe):
        assert_sound(result.program, like=program)
        for part in result.parts[checked : checked + 1]:
            assert_as_sound_as(part, program)


def fewest_parts(sources, supported):
    """Try every way to number the supported nodes' parts, until one has no cycle."""
    inside = [index for index, flag in enumerate(supported) if flag]
    for count in range(len(inside) + 1):
        for numbers in product(range(count), repeat=len(inside)):
            group = {i: f"outside {i}" for i in range(len(sources))} | dict(
                zip(inside, numbers, strict=True)
            )
            edges = {(group[s], group[i]) for i, each in enumerate(sources) for s in each if s >= 0}
            edges = {(a, b) for a, b in edges if a != b}
            while free := {a for a, _ in edges} - {b for _, b in edges}:
                edges = {(a, b) for a, b in edges if a not in free}
            if not edges:
                return count
    raise AssertionError("a part for each node has no cycle")


@examples(8)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5), st.booleans()), min_size=4, max_size=8)
)
def test_no_grouping_has_fewer_parts(drawn):
    sources = [(i - 1 - a, i - 1 - b) for i, (a, b, _) in enumerate(drawn)]
    supported = [flag for *_, flag in drawn]

    def forward(self, x):
        values = []
        for operands, flag in zip(sources, supported, strict=True):
            a, b = (values[index] if index >= 0 else x for index in operands)
            values.append(a + b if flag else a * b)
        return values

    program = torch.export.export(module_of(forward), (torch.ones(2),))
    result = ek.partition(program, lambda node: node.target is torch.ops.aten.add.Tensor)
    event(f"{len(result.parts)} parts")
    assert len(result.parts) == fewest_parts(sources, supported)
    assert sum(len(calls(part)) for part in result.parts) == sum(supported)
