"""Inputs of which torch records or saves too little, or in a spelling of its own."""

import enum
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.contract.support import DYNAMIC, codes, exported, from_archive, problems, vectors
from tests.support.programs import reloaded


class Side(enum.Enum):
    LEFT = 1


class Cache:
    """Registered as transformers does it: the context is the keys, and then settings."""

    def __init__(self, entries):
        self.entries = entries


class Box:
    def __init__(self, value):
        self.value = value


pytree.register_pytree_node(
    Cache,
    lambda cache: ([*cache.entries.values()], [[*cache.entries], [None]]),
    lambda values, context: Cache(dict(zip(context[0], values, strict=True))),
    serialized_type_name="saved_inputs.Cache",
    flatten_with_keys_fn=lambda cache: (
        [(pytree.MappingKey(key), value) for key, value in cache.entries.items()],
        [[*cache.entries], [None]],
    ),
)
pytree.register_pytree_node(
    Box,
    lambda box: ([box.value], None),
    lambda values, _: Box(*values),
    serialized_type_name="saved_inputs.Box",
    flatten_with_keys_fn=lambda box: ([(pytree.GetAttrKey("value"), box.value)], None),
)


def if_odd(x):
    return x * 2 if x.shape[0] % 2 else x


def every_contract(program):
    return [
        *map(ek.InputContract.from_program, (program, reloaded(program))),
        from_archive(program),
    ]


@pytest.mark.parametrize(("key", "path"), [(Side.LEFT, "d[Side.LEFT]"), ((0, 1), "d[(0, 1)]")])
def test_a_guard_behind_an_unusual_key(key, path):
    program = exported(
        lambda self, d: if_odd(d[key]), {key: torch.ones(3)}, shapes=[{key: [DYNAMIC]}]
    )
    if key is Side.LEFT:
        program.example_inputs = None  # torch would have to unpickle the enum.
    for contract in every_contract(program):
        assert problems(contract, {key: torch.ones(5)}) == []
        assert problems(contract, {key: torch.ones(4)}) == [("guard", path)]


def test_a_guard_on_a_cache_is_read_from_an_archive():
    def cache(size):
        return Cache({"keys": torch.ones(2), "values": torch.ones(size)})

    shapes = [[None, [DYNAMIC]]]
    program = exported(lambda self, c: if_odd(c.entries["values"]), cache(3), shapes=shapes)
    assert problems(from_archive(program), cache(5)) == []
    assert problems(from_archive(program), cache(4)) == [("guard", "c['values']")]


def test_a_guard_on_a_child_without_a_saved_name_says_the_way_out():
    program = exported(lambda self, b: if_odd(b.value), Box(torch.ones(3)), shapes=[[[DYNAMIC]]])
    with pytest.raises(ek.FormatError, match="use the contract of the live program"):
        from_archive(program)


def test_a_sparse_input_stays_sparse():
    sparse = torch.eye(3).to_sparse()
    for contract in every_contract(exported(lambda self, x: x.to_dense(), sparse)):
        assert (codes(contract, sparse), codes(contract, torch.eye(3))) == ([], ["layout"])


@pytest.mark.parametrize("strict", [False, True])
def test_an_example_that_was_a_weight(strict):
    model = nn.Linear(2, 2)
    with pytest.raises(ek.UnsupportedError, match="input was the model's own weight"):
        ek.checked_module(torch.export.export(model, (model.weight,), strict=strict))
    x = torch.randn(2, 2)
    module = ek.checked_module(ek.export(model, (model.weight,), strict=strict))
    torch.testing.assert_close(module(x), model(x))


def test_a_custom_object_as_an_argument_is_no_weight():
    library = Path(torch.__file__).parent / "lib" / "libtorchbind_test.so"
    if not library.exists():
        pytest.skip("this build of torch has no classes for tests")
    from torch.testing._internal.torchbind_impls import register_fake_classes

    torch.ops.load_library(library)
    register_fake_classes()
    adder, x = torch.classes._TorchScriptTesting._Foo(10, 20), torch.ones(2)
    program = exported(lambda self, adder, x: adder.add_tensor(x), adder, x)
    contract = ek.InputContract.from_program(program)
    assert (codes(contract, adder, x), codes(contract, 1, x)) == ([], ["type"])
    assert ek.checked_module(program)(adder, x).equal(adder.add_tensor(x))


def test_a_keyword_named_like_a_variadic_argument():
    x, y = vectors(2, 2)
    program = exported(lambda self, *xs, xs_0: xs[0] - xs_0, x, kwargs={"xs_0": y})
    with pytest.raises(ek.UnsupportedError, match="two of its arguments xs_0"):
        ek.InputContract.from_program(program)
