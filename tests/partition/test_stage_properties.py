"""Stages that feed one another do what the model does, wherever it is cut."""

import torch
from hypothesis import event, example, given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from tests.partition.test_stages import at, chained
from tests.program.snapshots import snapshot
from tests.support.generated import assert_same_calls, observe, on_tour, recipes
from tests.support.programs import assert_same, input_types, module_of, output_types
from tests.support.properties import examples
from tests.support.sources import FORMS, assert_as_sound_as, decomposes_faithfully, program_of
from tests.support.steps import OUT_WRITES, WRITES
from tests.support.steps import VIEWS as VIEW_STEPS

# Cuts go wrong where memory is shared and written, so half of the programs do little else.
RECIPES = recipes(size=(2, 5)) | recipes(
    [*WRITES, *OUT_WRITES, *VIEW_STEPS, "training norm"], size=(2, 5)
)
PLACES = st.lists(st.integers(0, 199), min_size=1, max_size=5)


def state_of(program):
    return {name: state.value.clone() for name, state in ek.named_state(program).items()}


def possible_cuts(program, recipe, places):
    """The nodes at these places, less those where a cut is refused because of a write or data."""
    calls = [node.name for node in program.graph.nodes if node.op == "call_function"]
    kept = []
    for name in (calls[place % len(calls)] for place in places if calls):
        try:
            ek.split_program(program, at(name))
        except ek.GraphError:
            assert recipe.uses({*WRITES, *OUT_WRITES, "pool", "training norm", "nonzero"})
        else:
            kept.append(name)
    return kept


@examples(2)
@given(recipe=RECIPES, form=FORMS, places=PLACES, checked=st.integers(0, 5))
@on_tour(form="exported", places=[11, 23, 37], checked=9)
def test_stages_do_what_the_model_does(recipe, form, places, checked):
    program = program_of(recipe, form)
    before, state = snapshot(program), state_of(program)
    stages = ek.split_program(program, at(*possible_cuts(program, recipe, places)))
    event(f"{len(stages)} stages")
    assert input_types(stages[0]) == input_types(program)
    assert output_types(stages[-1]) == output_types(program)
    assert list(map(output_types, stages[:-1])) == list(map(input_types, stages[1:]))
    assert_same_calls(chained(stages, ek.checked_module), recipe.model(), recipe)
    assert snapshot(program) == before
    assert_same(state_of(program), state)
    if checked < len(stages) and decomposes_faithfully(recipe):
        assert_as_sound_as(stages[checked], program)


VIEWS = {
    "transposed": lambda value: value.transpose(0, -1),
    "rotated": lambda value: value.movedim(-1, 0),
    "expanded": lambda value: value.unsqueeze(1).expand(-1, 2, *value.shape[1:]),
    "expanded last": lambda value: value.unsqueeze(-1).expand(*value.shape, 2),
    "every other": lambda value: value[..., ::2],
    "head": lambda value: value[:1],
    "tail": lambda value: value[-1:],
    "windows": lambda value: value.unfold(-1, min(2, value.shape[-1]), 1),
}


def raw(value):
    return value.as_strided([3], [2], 1).clone()


def flat_view(value):
    """A view that only works if a new tensor has the order in memory that it had when traced."""
    result = value + 1
    order = sorted(range(result.dim()), key=lambda axis: -result.stride(axis))
    return result.permute(order).view(-1)


USES = {
    "write": lambda value: value.select(-1, 0).select(0, 0).fill_(7) if value.dim() > 1 else value,
    "write to contiguous": lambda value: value.contiguous().add_(1),
    "write to reshaped": lambda value: value.reshape(-1)[:1].add_(1),
    "random": torch.rand_like,
    "view": flat_view,
    "raw": raw,
    "raw in a block": torch.no_grad()(raw),
}


@examples(25)
@given(
    views=st.lists(st.sampled_from(list(VIEWS)), max_size=3),
    use=st.sampled_from(list(USES)),
    dynamic=st.booleans(),
)
@example(views=["expanded"], use="write", dynamic=True)
@example(views=["rotated", "expanded"], use="random", dynamic=False)
@example(views=["transposed", "expanded", "head"], use="random", dynamic=False)
@example(views=["transposed", "expanded", "head"], use="view", dynamic=False)
@example(views=["windows"], use="write", dynamic=False)
@example(views=["every other"], use="write to contiguous", dynamic=False)
@example(views=["head"], use="raw in a block", dynamic=False)
def test_a_view_that_crosses_acts_as_it_did_or_the_cut_is_refused(views, use, dynamic):
    def forward(self, x):
        value = x.neg()
        for name in views:
            value = VIEWS[name](value)
        return x.sin(), USES[use](value), value.clone()

    model, x = module_of(forward), torch.randn(3, 2, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim.AUTO} if dynamic else None])
    before = snapshot(program)
    try:
        stages = ek.split_program(program, at("sin"))
    except ek.GraphError:
        loses_addresses = use.startswith("raw") and views
        assert loses_addresses or (use.startswith("write") and {*views} - {*list(VIEWS)[:4]})
    else:
        for given_ in (x, torch.randn(5, 2, 4)):
            if not ek.InputContract.from_program(program).violations(given_):
                assert_same(observe(chained(stages), [given_]), observe(model, [given_]))
    assert snapshot(program) == before
