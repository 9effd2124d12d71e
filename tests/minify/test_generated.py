"""`minify` on generated models, with a failure planted at one of their ops."""

import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

import exportkit as ek
from tests.minify.support import calls_in, name_of, ops_in
from tests.support.generated import Recipe, Step, recipes
from tests.support.programs import assert_sound
from tests.support.properties import examples


@examples(5)
@given(recipes(size=(1, 3)), st.integers(0, 50))
@example(Recipe((Step("ones"), Step("sin"), Step("add", 0, 2)), dims="plus one"), 2)
@example(Recipe((Step("autocast conv", 4),), dims="batch"), 1)
def test_a_reduced_program_is_sound_and_fails_in_the_planted_way(recipe, place):
    program = recipe.export()
    names = [name for name in ops_in(program) if name != "empty_like"]  # It has no one result.
    assume(names)
    planted = names[place % len(names)]

    def backend(candidate, args):
        for node in calls_in(candidate):
            if name_of(node) == planted:
                raise NotImplementedError(f"no kernel for {planted}")
        raise NotImplementedError("another fault, which the first one hides")

    before = [tensor.clone() for tensor in program.state_dict.values()]
    result = ek.minify(program, ek.raises_same_error(backend), progress=False)
    assert result.finished and planted in ops_in(result.reduced)
    assert all(map(torch.equal, program.state_dict.values(), before))
    assert_sound(result.reduced, atol=recipe.tolerance * 10)
