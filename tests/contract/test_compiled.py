"""The check in C is sure of a call only if the check in Python accepts it."""

import collections
import dataclasses
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import exportkit as ek
from exportkit._contract.check.compiled.api import why_not_compiled
from exportkit._contract.contract import checker_of
from tests.contract.support import assert_compiled_agrees, compiled_of, contract_of, problems
from tests.contract.written import tensor, written
from tests.support.properties import examples

needs_it = pytest.mark.skipif(bool(why_not_compiled()), reason=why_not_compiled())


def is_sure(contract, /, *args, **kwargs):
    return assert_compiled_agrees(contract, args, kwargs)


def is_good(contract, /, *args, **kwargs):
    return checker_of(contract).in_python(args, kwargs) is not None


def test_a_normal_install_builds_it():
    compiler = os.environ.get("CC", "cc").split()[0]
    has_compiler = compiler != "false" and shutil.which(compiler)
    assert ("not built" in why_not_compiled()) == (not has_compiler)


BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "min({}, {})"]
BINARY += ["max({}, {})", "({} if a < b else {})"]
terms = st.recursive(
    st.sampled_from(["a", "b", "a", "b", "-3", "0", "2", "7"]),
    lambda inner: st.builds(str.format, st.sampled_from(BINARY), inner, inner),
    max_leaves=5,
)
comparisons = st.builds(
    "{} {} {}".format, terms, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), terms
)
tests = comparisons | st.builds(
    str.format,
    st.sampled_from(["{} and {}", "{} or {}", "not ({}) or {}", "a / 3 < sqrt(abs(b)) or {}"]),
    comparisons,
    comparisons,
)
EDGES = [2**31, 2**62, 3037000500, 2**63 - 1, -(2**63), 2**63]
NUMBERS = {name: {"kind": "number", "type": "int", "size": name} for name in "ab"}


@needs_it
@examples(100)
@given(tests)
def test_arithmetic_is_pythons(test):
    try:
        contract = written(NUMBERS, dict.fromkeys("ab", (None, None)), [test])
    except ek.FormatError:  # It divides a number by zero.
        return
    for a in [*range(-4, 5), *EDGES]:
        for b in [*range(-4, 5), *EDGES]:
            sure = is_sure(contract, a, b)
            # Only an overflow or a division by zero may leave a good call to Python.
            if max(abs(a), abs(b)) < 5 and "//" not in test and "%" not in test:
                assert sure == is_good(contract, a, b)


@needs_it
def test_division_rounds_down():
    numbers = NUMBERS | {name: {"kind": "number", "type": "int", "size": name} for name in "qr"}
    contract = written(numbers, dict.fromkeys("abqr", (None, None)), ["a//b == q", "a % b == r"])
    for a in range(-7, 8):
        assert all(is_sure(contract, a, b, *divmod(a, b)) for b in (-3, -1, 2, 5))
    assert not is_sure(contract, 1, 0, 0, 0) and not is_sure(contract, -(2**63), -1, -(2**63), 0)


@st.composite
def integer_tensors(draw):
    """Views of every kind: transposed, with gaps, expanded, empty, and without axes."""
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    dtype = draw(st.sampled_from([torch.int64, torch.int32, torch.int16, torch.uint8]))
    strides = [draw(st.integers(0, 5)) for _ in shape]
    values = st.sampled_from([0, 1, 2, 3, 3, 3, 3, 4, 100])
    memory = torch.tensor(draw(st.lists(values, min_size=1, max_size=9)), dtype=dtype).repeat(50)
    view = memory.as_strided(shape, strides, draw(st.integers(0, 3)))
    return torch._neg_view(view) if draw(st.integers(0, 9)) == 0 else view


@needs_it
@examples(200)
@given(
    integer_tensors(), st.integers(-1, 1), st.sampled_from([3, "n"]), st.sampled_from([None, 100])
)
def test_elements_are_read_as_they_lie(x, low, high, ignored):
    limit = {"path": "x", "min": low, "max": high, "stretch": None, "ignore_index": ignored}
    inputs = {"x": tensor(*x.shape, dtype=str(x.dtype)[6:]), "y": tensor("n")}
    contract = written(inputs, {"n": (0, 9)}, values=True, elements=[limit | {"offsets": False}])
    values = x.resolve_neg().flatten().tolist()
    fits = all(low <= value <= (3 if high == 3 else 4) or value == ignored for value in values)
    assert is_sure(contract, x, torch.ones(4)) <= fits
    assert is_sure(contract, x, torch.ones(4)) == fits or x.is_neg()


@needs_it
@examples(100)
@given(integer_tensors(), st.lists(st.sampled_from([None, 0, 1, 2, "n"]), min_size=3, max_size=3))
def test_strides(x, strides):
    leaf = tensor(*x.shape, dtype=str(x.dtype)[6:]) | {"strides": strides[: x.dim()]}
    contract = written({"x": leaf, "y": tensor("n")}, {"n": (0, 9)}, strict=True)
    sure, good = (test(contract, x, torch.ones(3)) for test in (is_sure, is_good))
    assert sure == good or not x.numel()


@needs_it
@pytest.mark.filterwarnings("ignore")
def test_every_dtype_is_told_from_every_other():
    dtypes = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    made = {x: torch.empty(2, dtype=x) for x in dtypes if not str(x).startswith("torch.q")}
    for wanted in made:
        contract = written({"x": tensor(2, dtype=str(wanted)[6:])}, {})
        assert {dtype for dtype, x in made.items() if is_sure(contract, x)} <= {wanted}
    for name in ("float32", "bfloat16", "int64", "uint8", "bool"):
        assert is_sure(written({"x": tensor(2, dtype=name)}, {}), made[getattr(torch, name)])


@needs_it
@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors_are_left_to_python():
    contract, x = written({"x": tensor("n", 2)}, {"n": (0, 9)}), torch.ones(2, 2)
    assert is_sure(contract, x) and is_sure(contract, torch.nn.Parameter(x))
    good = [x.as_subclass(type("Sub", (torch.Tensor,), {})), FakeTensorMode().from_tensor(x)]
    bad = [x.to("meta"), x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), x.numpy(), None]
    bad += [torch._to_functional_tensor(x.to_sparse())]
    bad += [
        torch.nested.nested_tensor([x[0], x[0]]),
        torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
    ]
    for value in good + bad:
        assert not is_sure(contract, value)
        assert bool(problems(contract, value)) == any(value is each for each in bad)
    torch.vmap(lambda row: contract.check(row) or row)(torch.ones(3, 2, 2))
    ids = written({"x": tensor(2, dtype="int64")}, {}).restrict(values={"x": (0, 3)})
    assert not problems(ids, torch._efficientzerotensor(2, dtype=torch.int64))


@ek.register_class(ignore=["note"])
class Plain:
    def __init__(self, **values):
        vars(self).update(values)


@ek.register_class
@dataclasses.dataclass
class Declared:
    x: object
    mode: object = None


Named = collections.namedtuple("Named", "x y")
X = torch.ones(2)


def call(**changes):
    parts = {
        "plain": Plain(x=X, note=1, device=X.device),
        "declared": Declared([X, 3], torch.int8),
        "named": Named(X, "text"),
        "ordered": collections.OrderedDict(a=X, b=0.0),
        "table": {"a": (X, 1.5), 2: True},
    }
    return parts | changes


@pytest.fixture(scope="module")
def everything():
    return contract_of(lambda self, parts, *, key: key + 1, call(), kwargs={"key": X.clone()})


@needs_it
def test_every_kind_of_container_and_constant(everything):
    same = [
        {},
        {"plain": Plain(x=X, device=X.device, note=object())},
        {"plain": Plain(**json.loads('{"x": 0, "device": 0}') | {"x": X, "device": X.device})},
        {"table": {2: True, "a": (X, 1.5)}},
    ]
    other = [
        *({"plain": Plain(**x)} for x in ({"x": X}, {"device": X.device, "x": X})),
        *(
            {"plain": Plain(x=X, device=x, **more)}
            for x, more in [("cpu", {}), (X.device, {"y": 1})]
        ),
        *({"declared": Declared(x, torch.int8)} for x in ([X], (X, 3), [X, 3.0], [X, 4], X)),
        *({"named": x} for x in ((X, "text"), Named(X, "other"))),
        *({"ordered": collections.OrderedDict(a=X, **x)} for x in ({"b": -0.0}, {"c": 0.0})),
        *({"table": {"a": (X, 1.5)} | x} for x in ({}, {2: 1}, {3: True}, {2: True, 3: True})),
    ]
    assert all(is_sure(everything, call(**each), key=X) for each in same)
    assert all(problems(everything, call(**each), key=X) for each in other)
    assert problems(everything, call(), X) and problems(everything, call(), key=X, more=1)


@needs_it
def test_an_interrupt_is_not_swallowed():
    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compiled_of(contract_of(lambda self, d: d["a"] + 1, {"a": X}))(({Key("a"): X},), {})


@pytest.mark.long
@needs_it
def test_a_million_calls_from_threads_leak_nothing(everything):
    large = written({f"x{i}": tensor("n") for i in range(300)}, {"n": (1, 9)}, ["n / 2 < 2"])
    small = written({"x": tensor("n", dtype="int64")}, {"n": (1, 9)}).restrict(values={"x": (0, 3)})
    ids, parts, broken = torch.arange(3), call(), call(table={})
    calls = [
        (compiled_of(small), (ids,), {}, 120_000, True),
        (compiled_of(small), (ids + 2,), {}, 120_000, False),
        (compiled_of(everything), (parts,), {"key": X}, 5000, True),
        (compiled_of(everything), (broken,), {"key": X}, 5000, False),
        (compiled_of(large), (X,) * 300, {}, 100, True),
        (compiled_of(small), (ids.to("meta"),), {}, 100, False),
    ]
    wrong = []

    def run(share=1):
        for check, args, kwargs, count, is_accepted in calls:
            if any((check(args, kwargs) is None) == is_accepted for _ in range(count // share)):
                wrong.append(args)

    def references():
        gc.collect()
        return [*map(sys.getrefcount, (X, ids, parts, broken, *parts.values(), Plain, Declared))]

    before = references()
    threads = [threading.Thread(target=run) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    tracemalloc.start()
    run(share=10)
    references()
    # The interpreter's bounded cache of attribute names keeps some strings.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not wrong and references() == before and kept < 2000


@pytest.mark.parametrize("count", [1, 1001], ids=["generated at once", "generated when needed"])
def test_a_check_can_be_compiled_by_torch(count):
    none = {"kind": "constant", "value": None, "static": False}
    contract = written({"x": tensor(2), **{f"none_{i}": none for i in range(1, count)}}, {})
    rest = (None,) * (count - 1)
    contract.check(X, *rest)
    checked = torch.compile(
        lambda x: contract.check(x, *rest) or x + 1, backend="eager", fullgraph=True
    )
    assert checked(X).tolist() == [2, 2]


WITHOUT = """
import sys, torch
from click.testing import CliRunner
from exportkit._cli.commands import main
from exportkit._contract.check.compiled.api import why_not_compiled
from tests.contract.support import codes, compiled_of
from tests.contract.written import tensor, written

def run():
    why_not_compiled.cache_clear()
    contract = written({"x": tensor(2)}, {})
    assert not compiled_of(contract)
    assert (codes(contract, torch.ones(2)), codes(contract, torch.ones(3))) == ([], ["size"])
    print(CliRunner().invoke(main, ["--version"]).output.splitlines()[1])

name = "exportkit._contract.check.compiled.machine"
sys.modules[name] = None
run()
del sys.modules[name]
del torch.Tensor.__dlpack_c_exchange_api__
run()
"""


@needs_it
def test_without_the_extension_or_the_api_python_checks():
    output = subprocess.run(
        [sys.executable, "-c", WITHOUT], stdout=subprocess.PIPE, text=True
    ).stdout
    first, second = output.splitlines()
    assert first.startswith("check: Python, because the C extension was not built")
    assert second == "check: Python, because this torch lacks DLPack's C exchange API"
