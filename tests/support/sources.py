"""The forms in which a generated program reaches an edit, a cut or a runner."""

from hypothesis import strategies as st

from tests.support.generated import decomposed
from tests.support.programs import assert_sound, reloaded
from tests.support.steps import RANDOM

# Decomposing is slow, so half of the programs stay as they were exported.
FORMS = st.sampled_from(["exported", "loaded", "exported", "decomposed"])
# Whether a case also pays for `assert_sound`, which takes longer than all its other checks.
IN_DEPTH = st.sampled_from([True, False, False])


def decomposes_faithfully(recipe):
    """torch drops a draw that nothing uses, and makes a copy of what an idle dropout aliases."""
    return not recipe.uses({*RANDOM, "idle dropout"})


def program_of(recipe, form, model=None):
    program = recipe.export(model=model)
    if form == "decomposed" and decomposes_faithfully(recipe):
        return decomposed(program, recipe)
    # torch saves `state_dict` and `constants` apart, which unties the two.
    return reloaded(program) if form == "loaded" and recipe.tie == "none" else program


def assert_as_sound_as(program, source):
    """For a program that is called in another way than its source. torch fails some sources."""
    try:
        assert_sound(program)
    except Exception as error:
        try:
            assert_sound(source)
        except Exception:
            return
        raise error
