import collections
import itertools
import json
import pickle

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput

import exportkit as ek
from tests.contract.support import contract_of, from_archive
from tests.contract.written import accepts, tensor, written
from tests.support import models
from tests.support.conditions import condition_texts, intervals
from tests.support.programs import module_of
from tests.support.properties import examples

LENGTHS = [
    ("a", "b"),
    ("a", "b"),
    ("b", "a"),
    ("2*a", "b"),
    ("a", "a + b"),
    ("a + 1", "2*b + 1"),
    ("a", "a*b"),
    ("a*a", "b"),
]
designs = st.fixed_dictionaries(
    {
        "lengths": st.sampled_from(LENGTHS),
        "a": intervals(widest=5),
        "b": intervals(widest=5),
        "conditions": st.lists(condition_texts("ab"), max_size=2),
        "output": st.sampled_from(["a", "b", "a + b", "a*b", "(a + 1) // 2", "a - a // 2", "3"]),
    }
)


@st.composite
def design_pairs(draw):
    """Two designs that mostly differ in one way, since unrelated ones nearly always break."""
    old, other = draw(designs), draw(designs)
    changed = draw(st.lists(st.sampled_from(list(old)), min_size=1, max_size=2))
    return draw(st.permutations([old, old | {key: other[key] for key in changed}]))


def built(design):
    inputs = dict(zip("xy", map(tensor, design["lengths"]), strict=True))
    dims = {dim: design[dim] for dim in "ab"}
    return written(inputs, dims, design["conditions"], tensor(design["output"]))


def output_length(contract, *lengths):
    sizes = contract.sizes(*map(torch.empty, lengths))
    return eval(str(contract.outputs["output"].shape[0]), {}, sizes)


def breaks(old, new, *lengths):
    if not accepts(new, *lengths):
        return True
    return output_length(old, *lengths) != output_length(new, *lengths)


@examples(60)
@given(design_pairs())
def test_diff_agrees_with_brute_force_and_every_witness_is_one(pair):
    old, new = map(built, pair)
    calls = {
        tuple(eval(length, {"a": a, "b": b}) for length in pair[0]["lengths"])
        for a, b in itertools.product(range(9), repeat=2)
    }
    result = ek.diff(old, new)
    event(f"ok: {result.ok}")
    assert result.ok == (not any(breaks(old, new, *x) for x in calls if accepts(old, *x)))
    for change in filter(lambda change: change.breaking, result.changes):
        args, _ = old.sample(change.sizes)
        assert change.sizes is not None
        assert breaks(old, new, *map(len, args))
        assert change.kind == "output" or new.violations(*args)


limits = st.tuples(st.sampled_from([None, -1, 0, 1, "-n"]), st.sampled_from([None, 2, 3, "n - 1"]))


@examples(40)
@given(limits, limits, intervals(widest=3))
def test_limits_on_elements_agree_with_brute_force(before, after, rows):
    def contract(ends):
        limit = {"path": "ids", "min": ends[0], "max": ends[1], "stretch": None}
        elements = [limit | {"ignore_index": None, "offsets": False}] * (ends != (None, None))
        inputs = {"ids": tensor(1, dtype="int64"), "table": tensor("n")}
        return written(inputs, {"n": rows}, elements=elements, values=True)

    old, new = contract(before), contract(after)
    calls = [(torch.tensor([x]), torch.ones(n)) for x in range(-8, 9) for n in range(8)]
    refused = [call for call in calls if new.violations(*call) and not old.violations(*call)]
    assert ek.diff(old, new).ok == (not refused)


def tagger(vocabulary=100, positions=64, labels=4, batch=("batch", 16), forward=None):
    def tag(self, ids):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return {"logits": self.head(hidden), "pooled": hidden.mean(1)}

    model = module_of((lambda self, ids: forward(tag(self, ids), ids)) if forward else tag)
    model.tokens, model.positions = (torch.nn.Embedding(n, 8) for n in (vocabulary, positions))
    model.head = torch.nn.Linear(8, labels)
    shapes = [[Dim(batch[0], min=1, max=batch[1]), Dim("seq", min=1)]]
    program = ek.export(model, (torch.ones(2, 4, dtype=torch.int64),), dynamic_shapes=shapes)
    return ek.InputContract.from_program(program)


@pytest.fixture(scope="module")
def old():
    return tagger()


def kinds(result, breaking=True):
    return [(each.kind, each.path) for each in result.changes if each.breaking == breaking]


def test_a_larger_model_breaks_no_caller(old):
    new = tagger(200, 128, batch=("n", 32), forward=lambda result, ids: {"ids": ids + 1, **result})
    result = ek.diff(old, new)
    assert result
    assert str(result).splitlines() == [
        "No caller breaks.",
        "5 compatible changes",
        "  ids: axis 0 was between 1 and 16, and is now between 1 and 32",
        "  ids: axis 1 was between 1 and 64, and is now between 1 and 128",
        "  ids: each element was between 0 and 99, and is now between 0 and 199",
        "  output['ids']: i64[n, seq] is new",
        "  batch is now called n",
    ]
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"batch": ("batch", 8)}, ("range", "ids")),
        ({"positions": 32}, ("range", "ids")),
        ({"vocabulary": 99}, ("element", "ids")),
        ({"labels": 5}, ("output", "output['logits']")),
        ({"forward": lambda x, _: {"logits": x["logits"]}}, ("output", "output['pooled']")),
        (
            {"forward": lambda x, _: x | {"pooled": x["pooled"].half()}},
            ("output", "output['pooled']"),
        ),
        ({"forward": lambda x, ids: (ids.zero_(), x)[1]}, ("mutation", "ids")),
    ],
)
def test_each_kind_of_break(old, changes, expected):
    result = ek.diff(old, tagger(**changes))
    assert not result
    assert kinds(result) == [expected]


def test_a_new_condition_comes_with_a_witness(old):
    new = old.restrict(conditions=["batch*seq <= 1000"])
    (change,) = ek.diff(old, new).changes
    assert str(change) == "ids: calls now need batch*seq <= 1000; try batch = 16 and seq = 63"
    assert new.violations(*old.sample(change.sizes)[0])
    assert ek.diff(new, old).ok


X = torch.ones(2)


@pytest.mark.parametrize(
    ("forward", "args", "expected"),
    [
        (lambda self, x, o, more: x, (X, {"k": 1}, X + 1), ("signature", "more")),
        (lambda self, y, o: y, (X, {"k": 1}), ("signature", "x")),
        (lambda self, x, o: x, (X, {"k": 1, "m": 1}), ("structure", "o['m']")),
        (lambda self, x, o: x, (X, {"k": 2}), ("value", "o['k']")),
        (lambda self, x, o: x.float(), (X.half(), {"k": 1}), ("dtype", "x")),
        (lambda self, x, o: x[0], (X[None], {"k": 1}), ("rank", "x")),
        (lambda self, x, o: x[:2], (torch.ones(3), {"k": 1}), ("size", "x")),
    ],
)
def test_a_change_to_the_call_is_a_break(forward, args, expected):
    old, new = contract_of(lambda self, x, o: x, X, {"k": 1}), contract_of(forward, *args)
    assert kinds(ek.diff(old, new)) == [expected]
    assert new.violations(x=X, o={"k": 1})


def test_options_count(old):
    def given(**options):
        return ek.InputContract.from_json(old.to_json(), **options)

    assert kinds(ek.diff(old, given(strict=True))) == [("layout", "ids")] * 2
    assert kinds(ek.diff(old, given(values=True))) == [("element", "ids")]
    assert kinds(ek.diff(given(ignore=["dtype"]), old)) == [("dtype", "ids")]
    for lax, exact in [(given(ignore=["dtype"]), old), (old, given(strict=True, values=True))]:
        assert ek.diff(exact, lax).ok


def test_what_cannot_be_decided_is_not_ok(monkeypatch):
    monkeypatch.setattr("exportkit._contract.diff.api._STEPS_TO_FIND_BREAKS", 100_000)
    inputs, dims = {"x": tensor("a", "b", "c")}, dict.fromkeys("abc", (1, None))
    hard = written(inputs, dims, ["sin(a) != sin(b) + sin(c) + 0.123456789"])
    result = ek.diff(written(inputs, dims), hard)
    assert not result.ok
    assert kinds(result) == [("undecided", "x")]
    assert ek.diff(hard, hard).ok


def test_unknown_outputs_are_not_ok(old):
    unknown = ek.InputContract.from_json(json.dumps(json.loads(old.to_json()) | {"outputs": None}))
    assert kinds(ek.diff(unknown, old)) == kinds(ek.diff(old, unknown)) == [("undecided", "output")]


@pytest.mark.long
def test_two_exports_of_a_real_model():
    shallow, deep = (models.build("bert", layers).export() for layers in (1, 2))
    old, new = from_archive(shallow), ek.InputContract.from_program(deep)
    assert ek.diff(old, new) == ek.diff(new, old) == ek.ContractDiff(ok=True, changes=())
    static = ek.InputContract.from_program(models.build("bert", 1).export(dynamic=False))
    assert ek.diff(static, new).ok
    for change in ek.diff(old, static).changes:
        assert static.violations(**old.sample(change.sizes)[1])
    assert not ek.diff(old, static).ok


def test_a_lookup_that_is_unproven_is_not_ok():
    def contract(rows, index):
        model = module_of(lambda self, ids: self.table(index(ids)))
        model.table = torch.nn.Embedding(rows, 2)
        return ek.InputContract.from_program(ek.export(model, (torch.tensor([1, 2]),)))

    plain, hashed = contract(1000, lambda ids: ids), contract(1000, lambda ids: ids ^ 1)
    for old in (plain, hashed):
        assert kinds(ek.diff(old, contract(10, lambda ids: ids ^ 1))) == [("undecided", "")]
    assert ek.diff(hashed, hashed).ok


def test_a_squeeze_that_drops_a_batch_of_1_is_not_ok():
    old, new = (
        contract_of(forward, torch.ones(3, 1), shapes=[{0: Dim("n", min=1, max=8)}])
        for forward in (lambda self, x: x.squeeze(-1), lambda self, x: x.squeeze())
    )
    assert kinds(ek.diff(old, new)) == kinds(ek.diff(new, old)) == [("undecided", "output")]
    assert ek.diff(old.restrict(dims={"n": (2, 8)}), new).ok
    assert ek.diff(new, new).ok


def test_a_constant_that_is_ignored_may_have_any_value():
    constant = {"kind": "constant", "value": 3, "static": False}
    fixed = written({"k": constant}, {}, output=tensor(3), ignore=["value"])
    number = {"k": {"kind": "number", "type": "int", "size": "k"}}
    varying = written(number, {"k": (1, 10)}, output=tensor("k"), ignore=["value"])
    assert kinds(ek.diff(fixed, varying)) == [("type", "k")]
    assert kinds(ek.diff(varying, fixed)) == [("output", "output")]


def test_limits_on_parts_of_a_tensor():
    def contract(*parts):
        common = {"path": "x", "min": 0, "ignore_index": None, "offsets": False}
        elements = [
            common | {"max": most, "stretch": {"axis": 0, "start": start, "stop": stop}}
            for start, stop, most in parts
        ]
        return written({"x": tensor(8, dtype="int64")}, {}, elements=elements)

    assert ek.diff(contract((0, 5, 9)), contract((0, 3, 9))).ok
    narrower = ek.diff(contract((0, 1, 9), (1, 2, 9)), contract((0, 1, 5), (1, 2, 9)))
    assert kinds(narrower) == [("element", "x")]


def test_the_containers_of_the_outputs():
    def contract(result):
        return contract_of(lambda self, x: result(x + 1), X)

    pair = contract(lambda x: (x, x * 2))
    longer = ek.diff(pair, contract(lambda x: (x, x * 2, x * 3)))
    assert longer.ok
    assert "a caller that unpacks it must change" in str(longer)
    assert kinds(ek.diff(pair, contract(lambda x: {0: x, 1: x * 2}))) == [("output", "output")]
    assert kinds(ek.diff(contract(lambda x: (x, [])), contract(lambda x: (x,)))) == [
        ("output", "output[1]")
    ]


def returning(result):
    return lambda self, x: result(x + 1)


Pair, Swapped = collections.namedtuple("Pair", "a b"), collections.namedtuple("Swapped", "b a")


@pytest.mark.parametrize(
    ("before", "after", "use"),
    [
        (lambda x: Pair(x, -x), lambda x: Swapped(-x, x), lambda result: result[0]),
        (
            lambda x: SequenceClassifierOutput(logits=x),
            lambda x: SequenceClassifierOutput(loss=-x, logits=x),
            lambda result: result[0],
        ),
        (
            lambda x: BaseModelOutput(x),
            lambda x: {"last_hidden_state": x},
            lambda result: getattr(result, "last_hidden_state", -X),
        ),
    ],
)
def test_an_output_that_keeps_its_path_may_still_be_out_of_reach(before, after, use):
    old, new = (contract_of(returning(result), X) for result in (before, after))
    assert not torch.equal(use(before(X)), use(after(X)))
    assert old.outputs.keys() <= new.outputs.keys()
    assert "output" in dict(kinds(ek.diff(old, new)))
    assert ek.diff(old, old).ok


def test_a_size_1_that_a_compiled_runtime_now_refuses_is_not_ok():
    old, new = (
        contract_of(forward, torch.ones(3, 4), shapes=[{0: Dim("n", min=1, max=8)}])
        for forward in (lambda self, x: x.sum(0), lambda self, x: x.median(0).values)
    )
    assert kinds(ek.diff(old, new)) == [("undecided", "")]
    assert "on a compiled runtime, calls now need n >= 2" in str(ek.diff(old, new))
    assert ek.diff(old.restrict(dims={"n": (2, 8)}), new).ok
    assert ek.diff(new, new).ok
    assert ek.diff(new, old).ok


@pytest.mark.parametrize(
    ("narrow", "wide"), [("h / w <= 1.5", "h / w <= 2"), ("sqrt(h*w) <= 512", "0.1*h*w < 30000")]
)
def test_conditions_on_floats(narrow, wide):
    free = written({"x": tensor("h"), "y": tensor("w")}, dict.fromkeys("hw", (1, 4096)))
    old, new = (free.restrict(conditions=[test]) for test in (narrow, wide))
    assert ek.diff(old, new).ok
    (change,) = ek.diff(new, old).changes
    assert accepts(new, *change.sizes.values())
    assert not accepts(old, *change.sizes.values())
    with pytest.raises(ValueError, match="no call would be left"):
        old.restrict(conditions=[f"not {wide}"])
