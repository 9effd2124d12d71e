"""Arguments and containers: what `check` refuses, and what `bind` respells."""

import collections
import dataclasses
import enum
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit._contract.spec import MAX_NESTING, MAX_VALUES
from tests.contract.support import DYNAMIC, codes, contract_of, error_text, exported, problems
from tests.support.programs import module_of, reloaded

X, Y = torch.ones(2), torch.ones(3)
Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@ek.register_dataclass(static=["scale"])
@dataclasses.dataclass(frozen=True)
class Config:
    xs: list
    mask: torch.Tensor | None = None
    mode: Mode = Mode.FAST
    dtype: torch.dtype = torch.float32
    scale: float = 2.0


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


pytree.register_pytree_node(
    Box,
    lambda box: ([box.content], box.label),
    lambda children, label: Box(*children, label),
    flatten_with_keys_fn=lambda box: ([(pytree.GetAttrKey("content"), box.content)], box.label),
)


def everything(self, tree):
    return sum(leaf.sum() for leaf in pytree.tree_leaves(tree))


class Keywords(torch.nn.Module):
    def forward(self, x, scale=None, bias=None):
        return x - (0 if scale is None else scale) + 2 * bias


def test_missing_unexpected_and_repeated_arguments():
    contract = contract_of(lambda self, first, second: first.sum() + second.sum(), X, Y)
    assert problems(contract, X) == [("signature", "second")]
    assert problems(contract, X, Y, Y) == [("signature", "")]
    assert problems(contract, X, Y, first=X) == [("signature", "first")]
    assert problems(contract, X, Y, self=X) == [("signature", "self")]
    assert error_text(contract.bind, X, secnod=Y).splitlines()[2:] == [
        "  second: missing argument; expected f32[3]",
        "  secnod: unexpected argument; did you mean second?",
    ]


def test_keyword_for_position():
    contract = contract_of(lambda self, x: x + 1, X)
    assert "x: passed by keyword, but exported by position" in str(contract.violations(x=X)[0])
    assert codes(contract, x=Y) == ["signature", "size"]
    assert contract.bind(x=X) == ((X,), {})
    with pytest.raises(ek.InputError) as error:
        contract.bind(x=Y)
    assert [violation.code for violation in error.value.violations] == ["size"]


@pytest.mark.parametrize("finish", [lambda program: program, reloaded])
def test_a_position_means_what_it_does_in_forward(finish):
    a, b, c = torch.ones(2), torch.ones(2), torch.ones(2)
    program = torch.export.export(Keywords(), (), {"bias": c, "scale": b, "x": a})
    contract = ek.InputContract.from_program(finish(program))
    args, kwargs = contract.bind(a, b, c)
    assert args == ()
    assert [*map(id, kwargs.values())] == [id(c), id(b), id(a)]
    assert codes(contract, x=a, scale=b, bias=c) == []
    assert codes(contract, a, scale=b, bias=c) == ["signature"]


def test_a_position_never_fills_a_later_parameter():
    contract = ek.InputContract.from_program(torch.export.export(Keywords(), (X,), {"bias": X + 1}))
    assert "scale: unexpected argument" in error_text(contract.bind, X, X)


def test_positions_are_refused_when_their_order_is_unknown():
    program = torch.export.export(Keywords(), (), {"bias": X + 1, "x": X})
    for node in program.graph.nodes:
        node.meta.pop("nn_module_stack", None)
    contract = ek.InputContract.from_program(program)
    assert "pass bias and x by keyword" in error_text(contract.bind, X, X)


def test_our_export_stores_the_order_of_parameters():
    program = reloaded(ek.export(Keywords(), (), {"bias": X + 1, "x": X}))
    for node in program.graph.nodes:
        node.meta.pop("nn_module_stack", None)
    assert list(ek.InputContract.from_program(program).bind(X, bias=X)[1]) == ["bias", "x"]


def test_dicts_match_by_key_unless_strict():
    program = exported(everything, {"hi": X, "lo": Y})
    contract = ek.InputContract.from_program(program)
    strict = ek.InputContract.from_program(program, strict=True)
    swapped = {"lo": Y, "hi": X}
    assert codes(contract, swapped) == []
    assert list(contract.bind(swapped)[0][0]) == ["hi", "lo"]
    assert list(swapped) == ["lo", "hi"]
    assert problems(strict, swapped) == [("structure", "tree")]
    assert "keys are in another order" in error_text(strict.bind, swapped)


def test_wrong_keys_are_named():
    contract = contract_of(everything, {"image": X, 3: Y})
    assert error_text(contract.check, {"imgae": X, 3: X}).splitlines()[2:] == [
        "  tree['image']: missing; expected f32[2]",
        "  tree['imgae']: unexpected key; did you mean 'image'?",
        "  tree[3]: expected f32[3], got f32[2]",
        "    axis 0 is 2, but the program was exported with 3",
    ]


def test_a_defaultdict_gains_no_key():
    contract = contract_of(everything, collections.defaultdict(list, a=X))
    given = collections.defaultdict(list, b=X)
    assert codes(contract, collections.defaultdict(list, a=X)) == []
    assert codes(contract, given) == ["structure", "structure"]
    assert "missing" in error_text(contract.bind, given)
    assert list(given) == ["b"]


@pytest.mark.parametrize(
    ("example", "given"),
    [
        ([X, Y], (X, Y)),
        ((X, Y), [X, Y]),
        ((X, Y), Pair(X, Y)),
        (collections.deque([X, Y]), [X, Y]),
        ({"a": X}, collections.OrderedDict(a=X)),
        ({"a": X}, collections.UserDict(a=X)),
        (collections.OrderedDict(a=X), types.MappingProxyType({"a": X})),
        (Pair([X], Y), Pair((X,), Y)),
        (Config([X]), Config((X,))),
        (Box([X], "a"), Box((X,), "a")),
    ],
)
def test_other_spellings_of_a_container(example, given):
    contract = contract_of(everything, example)
    assert codes(contract, example) == []
    assert codes(contract, given) == ["structure"]
    assert "accept either" in error_text(contract.check, given)
    args, kwargs = contract.bind(given)
    assert pytree.tree_structure(args[0]) == pytree.tree_structure(example)
    assert codes(contract, *args, **kwargs) == []
    assert codes(contract, given) == ["structure"]  # The caller's value is as it was.


@pytest.mark.parametrize(
    ("example", "given"),
    [
        ([X, Y], [X]),
        ([X], X),
        ([X], "x"),
        ([], [X]),
        ({"a": X}, [X]),
        (Pair(X, Y), (X, Y)),
        (Config([X]), {"xs": [X]}),
        (Box(X, "a"), Box(X, "b")),
        (Box(X, frozenset([1])), Box(X, frozenset([2]))),
        (Box(X, "a"), None),
    ],
)
def test_other_structures(example, given):
    contract = contract_of(lambda self, x, tree: x + 1, X + 1, example)
    assert codes(contract, X, example) == []
    assert problems(contract, X, given) == [("structure", "tree")]
    assert "tree" in error_text(contract.bind, X, given)


def test_paths_are_written_as_typed():
    tree = {"it's": [Pair(X, Box(Y, 0))], 0: X + 1}
    assert list(contract_of(everything, tree).inputs) == [
        'tree["it\'s"][0].left',
        'tree["it\'s"][0].right.content',
        "tree[0]",
    ]


def test_guards_reach_into_records_and_custom_nodes():
    def forward(self, pair, box):
        return pair.left if pair.left.shape[0] < box.content.shape[0] else pair.right

    shapes = [Pair({0: DYNAMIC}, None), [{0: DYNAMIC}]]
    contract = contract_of(forward, Pair(X, X + 1), Box(Y, 0), shapes=shapes)
    assert problems(contract, Pair(Y, X), Box(Y, 0)) == [("guard", "box.content")]


@pytest.mark.parametrize("finish", [lambda program: program, reloaded])
@pytest.mark.parametrize(
    "change",
    [{"mode": Mode.EXACT}, {"mode": "junk"}, {"dtype": torch.int8}, {"mask": X}, {"scale": 2}],
    ids=str,
)
def test_a_changed_static_field_is_reported_by_its_path(finish, change):
    program = ek.export(module_of(lambda self, cfg: cfg.xs[0] * cfg.scale), (Config([X]),))
    contract = ek.InputContract.from_program(finish(program))
    assert codes(contract, Config([X])) == []
    assert problems(contract, Config([X], **change)) == [("value", f"cfg.{next(iter(change))}")]


def test_a_dataclass_registered_with_torch():
    @dataclasses.dataclass
    class Plain:
        x: torch.Tensor
        mask: torch.Tensor | None = None

    torch.export.register_dataclass(Plain)
    contract = contract_of(lambda self, cfg: cfg.x + 1, Plain(X))
    assert problems(contract, Plain(Y, X)) == [("size", "cfg.x"), ("value", "cfg.mask")]


def test_a_container_that_holds_itself():
    contract = contract_of(everything, [[X]])
    endless = []
    endless.append(endless)
    assert problems(contract, endless) == [("type", "tree[0][0]")]
    assert "got list of 1" in error_text(contract.bind, endless)


def test_a_huge_container_is_one_problem():
    contract = contract_of(everything, {"a": X})
    assert codes(contract, dict.fromkeys(range(MAX_VALUES + 1))) == ["structure"]
    many = dict.fromkeys(map(str, range(MAX_VALUES + 1)))
    assert codes(contract, {"a": X}, **many) == ["signature"]


def test_nesting_past_the_limit():
    tree = X
    for _ in range(MAX_NESTING + 1):
        tree = [tree]
    assert codes(contract_of(everything, tree[0]), tree[0]) == []
    with pytest.raises(ek.UnsupportedError, match="nested more than 64 levels"):
        contract_of(everything, tree)


def test_values_past_the_limit(monkeypatch):
    monkeypatch.setattr("exportkit._contract.spec.MAX_VALUES", 3)
    with pytest.raises(ek.UnsupportedError, match="more than 3 values"):
        contract_of(everything, [X, Y, X + 1])


tensors = st.builds(
    lambda shape, dtype: torch.ones(shape, dtype=dtype),
    st.sampled_from([(), (2,), (3,), (2, 3)]),
    st.sampled_from([torch.float32, torch.int64]),
)
trees = st.recursive(
    tensors | st.sampled_from([None, 1, 1.0, True, "a'b"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b'", 0]), inner, max_size=2)
    ),
    max_leaves=5,
)


def outline(tree):
    """What must be equal for two trees to be the same call."""
    if isinstance(tree, dict):
        return {key: outline(value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree), [outline(item) for item in tree]
    return (tree.dtype, tree.shape) if isinstance(tree, torch.Tensor) else repr(tree)


@given(trees, st.lists(trees, min_size=3, max_size=3), st.data())
def test_check_and_violations_agree_with_a_plain_comparison(example, others, data):
    contract = contract_of(lambda self, x, tree: x + 1, X, example)
    leaves, structure = pytree.tree_flatten(example)
    for index in range(len(leaves)):
        changed = [*leaves[:index], data.draw(trees), *leaves[index + 1 :]]
        others.append(pytree.tree_unflatten(changed, structure))
    for tree in [example, *others]:
        assert (codes(contract, X, tree) == []) == (outline(tree) == outline(example))


def test_arguments_are_listed_in_the_order_of_a_positional_call():
    model = module_of(lambda self, ids, mask=None, types=None, *, gain: ids + mask + types + gain)
    example = {name: torch.ones(2) for name in ("gain", "types", "ids", "mask")}
    contract = ek.InputContract.from_program(ek.export(model, (), example))
    names = [line.split()[0] for line in str(contract).splitlines()[1:5]]
    assert names == ["ids", "mask", "types", "gain"]
    assert "are ids, mask, types and gain" in error_text(contract.check, **example, zzz=1)
