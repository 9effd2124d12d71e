"""ExecuTorch, which `make models` runs in an environment of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime
from hypothesis import given
from torch.export import Dim

import exportkit as ek
from tests.contract.support import contract_of
from tests.contract.support import exported as export
from tests.guards.real import hold_to_eager, subject
from tests.guards.support import assert_eager_or_refused, call, exported, requests
from tests.support.programs import assert_same
from tests.support.properties import examples


def lowered(program):
    return Runtime.get().load_program(to_edge(program).to_executorch().buffer)


@pytest.fixture(scope="module", params=[False, True], ids=["pure", "writing"])
def served(request):
    model, program, contract = exported(request.param, transposed=False)
    return model, ek.guard(lowered(program), contract)


@examples(200)
@given(drawn=requests)
def test_eagers_result_or_a_refusal(served, drawn):
    assert_eager_or_refused(served[1], served[0], drawn)


def test_threads_share_a_guard(served):
    model, guarded = served
    calls = [call(1 + index % 4) for index in range(64)]
    expected = [model(*args, cache=kwargs["cache"].clone()) for args, kwargs in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: guarded(*each[0], **each[1]), calls))
    assert_same(results, expected, atol=1e-5, rtol=1e-4)


def test_a_dim_without_a_bound_is_held_to_the_memory_plan():
    program = export(lambda self, x: x * 2, torch.ones(3), shapes=[[Dim("n", min=1)]])
    loaded = lowered(program)  # A method does not keep its program alive.
    method = loaded.load_method("forward")
    guarded = ek.guard(method, ek.InputContract.from_program(program))
    assert guarded(torch.nn.Parameter(torch.ones(2))).tolist() == [2, 2]
    with pytest.raises(ek.InputError, match=r"between 1 and 3 \(the memory plan of ExecuTorch\)"):
        guarded(torch.ones(4))
    with pytest.raises(ek.GraphError, match=r"x is f64\[3\], but its input 0 is at most f32\[3\]"):
        ek.guard(method, contract_of(lambda self, x: x * 2, torch.ones(3).double()))


def test_a_method_for_a_transposed_example_is_refused():
    _, program, contract = exported(writes=False)
    with pytest.raises(ek.UnsupportedError, match="example of cache was neither contiguous"):
        ek.guard(lowered(program), contract)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_a_real_model(name):
    case, program, contract = subject(name)
    hold_to_eager(ek.guard(lowered(program), contract), case)
