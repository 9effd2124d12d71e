"""The analysis against brute force, on generated chains of integer ops."""

import itertools
import random
import re

import pytest
import torch
from hypothesis import assume, event, example, given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._contract.elements import can_both_hold, range_at, stretch_of
from exportkit._contract.spec import ElementLimit, Stretch
from exportkit._symbolic.expressions import holds
from exportkit._symbolic.inequalities import Prover
from tests.contract.support import problems
from tests.limits.chains import ENDS, ROWS, STARTS, STEPS, Chain
from tests.limits.support import FORMS, contract_of
from tests.support.programs import assert_same
from tests.support.properties import examples

# A shape mismatch with an "indexing result" is not about an index. It comes from a size that torch
# has taken for fixed, as that of `x[:2]` is.
_ABOUT_AN_INDEX = re.compile(
    r"index(?!ing result)|indices|out of (bounds|range)|Class values|Target", re.I
)


def calls(dtype, rows, seed):
    """Every small value in all places and in one, the ends of the dtype, and mixtures."""
    rng, limits = random.Random(seed), torch.iinfo(dtype)
    far = [limits.min, limits.min + 1, limits.max - 1, limits.max, 2**32 + 1, 257, -100]
    values = [value for value in (*range(-14, 15), *far) if limits.min <= value <= limits.max]
    for count, size in itertools.product((1, 2, 3, 6, 7, 9), rows):
        table = torch.arange(2.0 * size).view(size, 2)
        for value in values if count == 3 else rng.sample(values, 6):
            yield torch.full((count, 3), value, dtype=dtype), table
        for usual in range(8):
            ids = torch.tensor([usual + rng.randint(0, 1) for _ in range(3 * count)], dtype=dtype)
            yield ids.view(count, 3).clone(), table
            ids[rng.randrange(len(ids))] = rng.choice(values)
            yield ids.view(count, 3), table


def hold_to_brute_force(model, program, dtype=torch.int64, seed=0):
    """Returns the contract, and how many calls crashed."""
    contract, module = contract_of(program, values=True), ek.checked_module(program)
    by_size = ek.InputContract.from_program(program)
    state = [entry.value for entry in ek.named_state(program).values()]
    crashes = 0
    for call in calls(dtype, (1, 3, 8) if model.table_is_input else (7,), seed):
        try:
            (expected,) = program.graph_module(*state, *call)
        except (IndexError, RuntimeError) as error:
            if _ABOUT_AN_INDEX.search(str(error)):
                crashes += 1
                assert problems(contract, *call) or contract.unproven, call
                with pytest.raises(ek.InputError):
                    module(*call)
            continue
        if refusals := by_size.violations(*call):  # Only torch's own guards may refuse it.
            assert not any("rows of" in v.message or "classes" in v.message for v in refusals)
        else:
            assert_same(module(*call), expected)
    if not contract.unproven:
        args, _ = contract.sample(seed=seed)
        contract.check(*args)
    return contract, crashes


numbers = st.integers(-3, 7)
chains = st.builds(
    Chain,
    st.tuples(st.just("ids") | st.sampled_from(list(STARTS)), numbers),
    st.lists(st.tuples(st.sampled_from(list(STEPS)), numbers), max_size=4),
    st.sampled_from(list(ENDS)),
    st.booleans(),
)


@examples(12)
@given(
    chains,
    st.sampled_from([torch.int64, torch.int64, torch.int32, torch.uint8]),
    st.sampled_from(["live", "live", "decomposed"]),
    st.integers(0, 99),
)
def test_nothing_safe_raises_and_nothing_refused_would_run(model, dtype, form, seed):
    try:
        program = FORMS[form](model.exported(dtype))
    except Exception:  # Such as a negative constant for uint8.
        assume(False)
    contract, crashes = hold_to_brute_force(model, program, dtype, seed)
    event(f"{'unproven' if contract.unproven else 'proven'}, {'crashes' if crashes else 'none'}")


def test_an_op_that_is_safe_only_at_size_one_is_unproven():
    model = Chain(("ids", 0), [("rest", 0), ("sum", 0)], "index", table_is_input=True)
    contract = contract_of(model.exported(torch.int32), values=True)
    assert contract.unproven
    contract.check(torch.zeros(5, 3, dtype=torch.int32), torch.ones(7, 2))


def test_an_op_that_is_safe_for_no_value_of_the_dtype_is_unproven():
    model = Chain(("ids", 0), [("add", 6)], "embedding")
    contract, crashes = hold_to_brute_force(model, model.exported(torch.uint8), torch.uint8)
    assert crashes and contract.unproven


def test_a_sample_has_sizes_at_which_two_limits_on_an_element_share_a_value():
    model = Chain(("ids", 0), [("write a view", 4)], "embedding", table_is_input=True)
    contract = contract_of(model.exported(), values=True)
    for seed in range(20):
        args, _ = contract.sample(seed=seed)
        contract.check(*args)
        assert len(model(*args)) == args[0].numel()


ends = st.none() | st.integers(-3, 3) | st.just("n")
stretches = st.builds(
    Stretch, st.integers(0, 1), st.integers(-3, 3), st.none() | st.integers(-3, 3)
)
element_limits = st.builds(ElementLimit, st.just("x"), ends, ends, st.none() | stretches)


@given(element_limits, element_limits, st.integers(0, 5))
@example(ElementLimit("x", 0, 1), ElementLimit("x", "n", None, Stretch(0, -1, None)), 2)
def test_two_limits_can_both_hold_exactly_if_every_element_has_a_value(first, second, n):
    def has_values(*limits):
        allowed = torch.ones(n, 3, 17, dtype=torch.bool)
        for limit in limits:
            low, high = range_at(limit, {"n": n})
            stretch_of(allowed, limit)[..., [not low <= v <= high for v in range(-8, 9)]] = False
        return bool(allowed.any(-1).all())

    assume(has_values(first) and has_values(second))
    test = can_both_hold(first, second, ["n", 3], Prover({"n": (0, 5)}))
    assert holds(test, {"n": n}) == has_values(first, second)


NOT_FOLLOWED_BACK = {"square", "cumsum", "sum", "fmod", "log", "alpha", "float"}


@pytest.mark.long
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("start", ["ids", "arange"])
def test_each_step_is_followed(start, step):
    # An index that starts at 0 is always refused after a subtraction, so it starts higher.
    steps = [("add", 2), (step, 2)] if step in ("sub", "read a view") else [(step, 2)]
    model = Chain((start, 0), steps, "embedding")
    contract, _ = hold_to_brute_force(model, model.exported())
    assert not contract.unproven or step in NOT_FOLLOWED_BACK


@pytest.mark.long
@pytest.mark.parametrize("start", STARTS)
def test_each_start_is_followed(start):
    model = Chain((start, 1), [], "index", table_is_input=True)
    contract, crashes = hold_to_brute_force(model, model.exported())
    assert crashes
    assert not contract.unproven


@pytest.mark.long
@pytest.mark.parametrize("form", ["live", "decomposed"])
@pytest.mark.parametrize("end", ENDS)
def test_each_op_has_the_limits_at_which_eager_starts_to_raise(end, form):
    model = Chain(("ids", 0), [], end)
    contract, _ = hold_to_brute_force(model, FORMS[form](model.exported()))
    spec = contract.inputs["ids"]
    allowed = {*range(spec.min_value, spec.max_value + 1), spec.ignore_index}
    for value in (-100, *range(-ROWS - 1, ROWS + 1)):
        try:
            model(torch.full((2, 3), value), None)
        except (IndexError, RuntimeError):
            assert value not in allowed
        else:
            assert value in allowed
    assert not contract.unproven
