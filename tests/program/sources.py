"""The forms in which a generated program reaches an edit or a cut."""

from hypothesis import strategies as st

from tests.support.generated import decomposed
from tests.support.programs import assert_sound, reloaded

# Decomposing is slow, so half of the programs stay as they were exported.
FORMS = st.sampled_from(["exported", "loaded", "exported", "decomposed"])


def program_of(recipe, form):
    program = recipe.export()
    if form == "decomposed":
        return decomposed(program, recipe)
    return reloaded(program) if form == "loaded" else program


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
