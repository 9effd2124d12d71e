import builtins
import keyword

from hypothesis import given
from hypothesis import strategies as st

from exportkit._graph.names import Namespace
from tests.support.properties import examples

WISHES = st.text(max_size=3) | st.sampled_from(
    ["x", "x_1", "class", "self", "input", "torch", "inf", "__x", "a.b", "a_b", "ﬁ", "fi"]
)


@examples(100)
@given(st.lists(WISHES, max_size=6))
def test_claimed_names_are_distinct_variables_of_a_method(wishes):
    names = list(Namespace().claim_all(dict(enumerate(wishes))).values())
    scope = {}
    exec(f"class A:\n def f(self, {', '.join(names)}): pass", scope)
    assert scope["A"].f.__code__.co_varnames == ("self", *names)
    assert not set(names) & {*keyword.kwlist, *dir(builtins), "torch", "inf"}


def test_a_suffix_does_not_displace_a_free_name():
    assert Namespace(["x"]).claim_all({0: "x", 1: "x_1"}) == {0: "x_2", 1: "x_1"}
