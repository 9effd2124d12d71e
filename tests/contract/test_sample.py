"""`InputContract.sample` and `exportkit.testing.inputs`."""

import collections
import dataclasses
import enum
import functools
import random
import subprocess
import sys
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit._contract import spec
from exportkit.testing import inputs
from tests.contract.support import DYNAMIC, contract_of, exported, vectors
from tests.support.programs import assert_same
from tests.support.properties import examples

Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = 1


@ek.register_dataclass(static=["mode"])
@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    mode: Mode

    def __post_init__(self):
        assert self.x.min() >= 0


class Bag:
    def __init__(self, item, mode):
        self.item, self.mode = item, mode


pytree.register_pytree_node(
    Bag,
    lambda bag: ([bag.item], [bag.mode]),
    lambda items, context: Bag(*items, *context),
    flatten_with_keys_fn=lambda bag: ([(pytree.GetAttrKey("item"), bag.item)], [bag.mode]),
)

N, M = Dim("n", min=1), Dim("m", min=1, max=40)
AUTO = {0: DYNAMIC}
TABLE = torch.randn(2, 3)
SHARED = torch.randn(3)
# A forward, its example, and its dynamic shapes.
PROGRAMS = {
    "derived": (lambda s, x, y: x[1::3] + y[::2], vectors(13, 8), [{0: 3 * N + 1}, {0: 2 * N}]),
    "product": (
        lambda s, x, z: x.flatten() + z,
        [torch.randn(3, 4), torch.randn(12)],
        [{0: DYNAMIC, 1: DYNAMIC}, AUTO],
    ),
    "divisible": (lambda s, x: x + 1 if x.shape[0] % 16 == 0 else x, vectors(32), [AUTO]),
    "ordered": (lambda s, x, y: x if x.shape[0] < y.shape[0] else y, vectors(3, 5), [AUTO, AUTO]),
    "int": (lambda s, x, k, gain: x * k * gain, [torch.randn(3), 4, 0.5], [{0: M}, DYNAMIC, None]),
    "ids": (
        lambda s, ids, keep: TABLE[ids] * keep[:, None],
        [torch.tensor([0, 1, 1]), torch.tensor([True, False, True])],
        [{0: N}, {0: N}],
    ),
    "transposed": (lambda s, x: x.T.view(-1), [torch.randn(3, 4).T], [AUTO]),
    "aliased": (lambda s, x, y: x - 2 * y, [SHARED, SHARED], None),
    "nested": (
        lambda s, tree, point, bag: tree["a"][0] + point.y + bag.item,
        [
            {"a": [torch.randn(3), None], 7: collections.OrderedDict(k=("text", True))},
            Point(*vectors(2, 3)),
            Bag(torch.randn(3), Mode.FAST),
        ],
        None,
    ),
}


@functools.cache
def case(name):
    forward, example, shapes = PROGRAMS[name]
    program = exported(forward, *example, shapes=shapes)
    contract = ek.InputContract.from_program(program)
    return forward, ek.checked_module(program), contract, program


def sizes_of(call):
    return tuple(leaf.shape for leaf in pytree.tree_leaves(call) if torch.is_tensor(leaf))


@pytest.mark.parametrize("name", PROGRAMS)
@examples(12)
@given(data=st.data())
def test_samples_pass_the_check_and_run(name, data):
    forward, module, contract, _ = case(name)
    for args, kwargs in contract.sample(seed=data.draw(st.integers())), data.draw(inputs(contract)):
        contract.check(*args, **kwargs)
        result = module(*args, **kwargs)
        assert_same(result, forward(None, *args, **kwargs))


@pytest.mark.parametrize("name", ["product", "ordered", "transposed", "nested"])
def test_strict_samples_run_in_torchs_own_module(name):
    forward, _, _, program = case(name)
    contract = ek.InputContract.from_program(program, strict=True)
    args, _ = contract.sample(seed=3)
    contract.check(*args)
    assert_same(program.module()(*args), forward(None, *args))


@pytest.mark.parametrize("strides", [(1, 5), (4, 2), (0, 1)])
def test_strict_samples_keep_each_column_to_its_own_limit(strides):
    def forward(self, x):
        return torch.ones(2)[x[:, 0]] + torch.ones(99)[x[:, 1]]

    ids = torch.zeros(20, dtype=torch.int64).as_strided((5, 2), strides)
    contract = ek.InputContract.from_program(exported(forward, ids), strict=True, values=True)
    args, _ = contract.sample()
    contract.check(*args)
    assert forward(None, *args).shape == (5,)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_contract_gives_the_same_samples(name):
    contract = case(name)[2]
    assert_same(ek.InputContract.from_json(contract.to_json()).sample(), contract.sample())


def test_an_archive_gives_samples_that_run(tmp_path):
    forward, module, _, program = case("product")
    torch.export.save(program, tmp_path / "model.pt2")
    args, _ = ek.InputContract.from_file(tmp_path / "model.pt2").sample(seed=1)
    assert_same(module(*args), forward(None, *args))


@pytest.mark.parametrize("name", ["derived", "product", "divisible", "ordered"])
def test_seeds_vary_sizes_which_stay_small(name):
    contract = case(name)[2]
    shapes = {sizes_of(contract.sample(seed=seed)) for seed in range(30)}
    assert len(shapes) >= 4
    assert all(0 < size <= 100 for call in shapes for shape in call for size in shape)


def test_a_seed_fixes_the_values_and_no_global_generator_moves():
    contract = case("int")[2]
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (contract.sample({"m": 9}, seed=seed)[0][0] for seed in (1, 1, -1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_pins():
    assert sizes_of(case("derived")[2].sample({"n": np.int64(100)})) == ((301,), (200,))


def test_size_zero_comes_only_when_pinned():
    contract = contract_of(lambda s, x: x + 1, torch.randn(3), shapes=[{0: Dim("n", min=0)}])
    assert all(len(contract.sample(seed=seed)[0][0]) for seed in range(30))
    assert sizes_of(contract.sample({"n": 0})) == ((0,),)
    assert sizes_of(hypothesis.find(inputs(contract), lambda call: True)) == ((0,),)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"m": 41}, "m is 41, but must be between 1 and 40"),
        ({"m": 4.0}, r"sizes\['m'\] must be an int, got 4.0"),
        ({"m": True}, "must be an int"),
        ([4], "sizes must be a dict from dim name to int"),
    ],
)
def test_bad_pins(sizes, message):
    with pytest.raises(ek.InputError, match=message):
        case("int")[2].sample(sizes)
    with pytest.raises(ek.InputError, match=message):
        inputs(case("int")[2], sizes=sizes)


def test_a_dataclass_is_made_without_running_its_init():
    program = exported(lambda s, batch: batch.x + 1, Batch(torch.rand(50), Mode.FAST))
    (batch,), _ = ek.InputContract.from_program(program).sample()
    assert (type(batch), batch.mode) == (Batch, Mode.FAST)
    assert batch.x.min() < 0


def contract_with(node, **options):
    return ek.InputContract(spec.Spec((spec.NamedArgument("x", True, node),), **options))


MATRIX = spec.TensorLeaf("float32", "cpu", "strided", (2, 3))


@pytest.mark.parametrize(
    "change",
    [
        *({"dtype": name} for name in ("bfloat16", "complex128", "uint16", "float8_e4m3fn")),
        {"device": "meta"},
        {"layout": "sparse_coo"},
        *({"strides": strides} for strides in ((0, 1), (8, 2), (None, 1), (1, 2))),
    ],
    ids=str,
)
def test_every_kind_of_tensor(change):
    contract = contract_with(replace(MATRIX, **change), strict=True)
    assert contract.violations(**contract.sample()[1]) == ()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (spec.ObjectLeaf("ns.Queue"), "does not say what a Queue holds"),
        (spec.ContainerNode("record", "gone.Pair", (), ()), "no class is registered as gone.Pair"),
        (spec.ConstantLeaf('{"enum": "gone:Mode", "member": "A"}'), "import gone first"),
        (replace(MATRIX, device="cuda:99"), "this machine has no device cuda:99"),
        (replace(MATRIX, dtype="qint8"), "cannot convert numbers to torch.qint8"),
    ],
)
def test_what_cannot_be_made_is_refused(node, message):
    with pytest.raises(ek.UnsupportedError, match=f"cannot make x.*{message}"):
        contract_with(node).sample()


def test_the_strategy_shrinks_to_the_smallest_failing_sizes():
    call = hypothesis.find(inputs(case("ordered")[2]), lambda call: len(call[0][0]) >= 4)
    assert sizes_of(call) == ((4,), (5,))


def test_the_strategy_needs_a_contract():
    with pytest.raises(ek.UnsupportedError, match="got an ExportedProgram"):
        inputs(case("int")[3])


def test_hypothesis_is_optional():
    code = (
        "import sys; sys.modules['hypothesis'] = None; import exportkit.testing as t; t.inputs(0)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs Hypothesis; pip install hypothesis" in run.stderr
