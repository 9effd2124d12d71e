"""The generator of programs draws what it says, and `assert_sound` can fail."""

import pytest
import torch
from hypothesis import given, settings
from torch.export import Dim

import exportkit as ek
from exportkit._graph.walk import all_nodes, placeholders
from tests.support.generated import DIMS, DTYPES, TIES, TOUR, assert_same_calls, recipes
from tests.support.programs import assert_sound, module_of
from tests.support.steps import STEPS


def assert_everything_is_among(drawn):
    assert {step.name for recipe in drawn for step in recipe.steps} == STEPS.keys()
    for option, choices in {"dims": DIMS, "dtype": DTYPES, "tie": TIES}.items():
        assert {getattr(recipe, option) for recipe in drawn} == set(choices)


@pytest.mark.long
def test_every_step_and_option_is_drawn():
    drawn = []
    settings(max_examples=1000)(given(recipes())(lambda r: drawn.append(r)))()
    assert_everything_is_among(drawn)


def test_the_tour_has_every_step_and_option():
    assert_everything_is_among(TOUR)


@pytest.mark.long
@pytest.mark.parametrize("recipe", TOUR, ids=lambda recipe: recipe.dims)
def test_each_step_leaves_its_op_in_a_program_that_acts_as_the_model(recipe):
    program = recipe.export()
    for index, step in enumerate(recipe.steps):
        made = [
            str(node.target)
            for node in all_nodes(program.graph_module)
            if f"steps.{index}" in dict(node.meta.get("nn_module_stack", {}).values())
        ]
        assert any(STEPS[step.name].op in op for op in made), step
    assert ek.named_state(program)["weight"].mutated
    assert_same_calls(program.module(), recipe.model(), recipe)


def other_guard_(program):
    program._guards_code[0] = program._guards_code[0].replace("5", "6")


def static_result_(program):
    with ek.detect_fake_mode(program):
        program.graph.output_node().args[0][0].meta["val"] = torch.empty(3)


def static_dim_(program):
    int(placeholders(program.graph)[0].meta["val"].shape[0])


def false_dtype_(program):
    (sin,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    sin.meta["val"] = sin.meta["val"].half()


@pytest.mark.parametrize("spoil_", [other_guard_, static_result_, static_dim_, false_dtype_])
def test_a_spoiled_program_is_not_sound(spoil_):
    model = module_of(lambda self, x: x.sin().cos() if x.shape[0] != 5 else x)
    program = torch.export.export(model, (torch.ones(3),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    copy = ek.copy_program(program)
    assert_sound(copy, like=program)
    spoil_(copy)
    with pytest.raises(AssertionError):
        assert_sound(copy, like=program)
