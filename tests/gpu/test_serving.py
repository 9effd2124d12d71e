"""On CUDA a bad index fails every later call of the process, so it must be refused beforehand."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from torch import nn

import exportkit as ek
from tests.gpu.support import GPU, needs_gpu, on_gpu
from tests.support.generated import assert_close, on_tour, recipes
from tests.support.programs import assert_same, module_of
from tests.support.properties import examples

pytestmark = needs_gpu

VOCABULARY, POSITIONS = 50, 16
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 8), nn.Embedding(POSITIONS, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        return self.head(self.tokens(ids) + self.positions(places)).relu()


def ids_of(batch, length):
    return torch.randint(VOCABULARY, (batch, length), device=GPU)


def exported(model, device=GPU):
    return ek.export(model, (ids_of(2, 5).to(device),), dynamic_shapes="batch seq")


def saved(model, folder):
    torch.export.save(exported(model), folder / "model.pt2")
    return ek.load(folder / "model.pt2")


def moved(model, _):
    return ek.checked_module(exported(copy.deepcopy(model).cpu(), "cpu")).to(GPU)


def packaged(model, folder):
    program, path = exported(model), str(folder / "package.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    ek.InputContract.from_program(program).embed(path)
    return ek.load(path)


RUNTIMES = {
    "checked module": lambda model, _: ek.checked_module(exported(model)),
    "prepacked": lambda model, _: ek.checked_module(ek.freeze(exported(model)), prepack=True),
    "pickled": lambda model, _: pickle.loads(pickle.dumps(ek.checked_module(exported(model)))),
    "moved": moved,
    "saved": saved,
    "guard": lambda model, _: ek.guard(model, ek.InputContract.from_program(exported(model))),
    "AOTInductor": packaged,
}


def test_without_a_check_a_bad_token_id_fails_the_next_call_too():
    code = """
import torch
table = torch.nn.Embedding(5, 2).cuda()
for token in (5, 0):
    try:
        table(torch.tensor([token], device="cuda")).cpu()
    except RuntimeError:
        print("failed", token)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "failed 5" in result.stdout and "failed 0" in result.stdout


@pytest.mark.parametrize("runtime", RUNTIMES)
@torch.no_grad()
def test_a_bad_token_id_is_refused_and_the_next_call_works(runtime, tmp_path):
    model = Encoder().to(GPU).eval()
    serve = RUNTIMES[runtime](model, tmp_path)
    good = ids_of(3, 7)
    for token in (VOCABULARY, -1):
        bad = good.clone()
        bad[1, 4] = token
        with pytest.raises(ek.InputError, match=rf"element \[1, 4\] is {token}, but must be"):
            serve(bad)
        assert_same(serve(good), model(good), **CLOSE)
    for bad, message in [(ids_of(2, POSITIONS + 1), "axis 1 is 17"), (good.cpu(), "cpu")]:
        with pytest.raises(ek.InputError, match=message):
            serve(bad)
    for other in (ids_of(7, 4).t(), ids_of(4, 9)[:, 1:6], ids_of(1, 1), ids_of(9, POSITIONS)):
        assert_same(serve(other), model(other), **CLOSE)


def test_an_index_that_the_model_computes_is_tested_as_it_runs():
    model = module_of(lambda self, x: self.table[x.long()], table=torch.arange(4.0, device=GPU))
    good, bad = on_gpu((torch.tensor([1.5, 3.2]), torch.tensor([1.5, 4.2])))
    module = ek.checked_module(ek.export(model, (good,)))
    with pytest.raises(ek.InputError):
        module(bad)
    assert module(good).tolist() == [1, 3]


def test_a_request_and_a_sample_are_made_on_the_device():
    model = Encoder().to(GPU)
    module = ek.checked_module(exported(model))
    for args, kwargs in (module.contract.convert({"ids": [[1, 2, 3]]}), module.contract.sample()):
        assert args[0].device.type == GPU
        assert_same(module(*args, **kwargs), model(*args), **CLOSE)


@torch.no_grad()
def test_a_checked_module_can_be_captured_in_a_cuda_graph():
    model, ids = Encoder().to(GPU), ids_of(2, 4)
    module, graph = ek.checked_module(exported(model)), torch.cuda.CUDAGraph()
    module(ids)
    with torch.cuda.graph(graph):
        result = module(ids)
    ids.copy_(ids_of(2, 4))
    graph.replay()
    assert_same(result, model(ids), **CLOSE)


@torch.no_grad()
def test_the_check_reads_ids_that_are_still_being_written_on_another_stream():
    module, ids = ek.checked_module(exported(Encoder().to(GPU))), ids_of(2, 4)
    module(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        ids.fill_(VOCABULARY)
        with pytest.raises(ek.InputError):
            module(ids)


@examples(10)
@on_tour()
@given(recipe=recipes(ties=["none"]))
def test_generated_programs_equal_eager_checked_and_frozen(recipe):
    def model():
        return recipe.model().to(GPU)

    def results(function):
        with torch.no_grad(), torch.device(GPU):
            torch.manual_seed(0)
            return [(function(*args), args) for args in map(on_gpu, calls())]

    def calls():
        with torch.device("cpu"):
            return [recipe.inputs(2, 4, 0), recipe.inputs(3, 5, 1)]

    torch._dynamo.reset_code_caches()
    subject, example = model(), on_gpu(recipe.inputs())
    with torch.device(GPU):
        program = torch.export.export(subject, example, dynamic_shapes=recipe.dynamic_shapes())
    expected = results(model())
    for each in (ek.freeze(program), program):
        assert_close(results(ek.checked_module(each)), expected, recipe)
