"""`checked_module` gives eager's result for every call that it accepts."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import exportkit as ek
from tests.contract.support import (
    DYNAMIC,
    FINISHES,
    error_text,
    every_finish,
    exported,
    laid_out,
    vectors,
)
from tests.support import models
from tests.support.programs import assert_same, module_of


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        self.layers[2].weight = self.layers[0].weight
        self.unused = nn.Linear(1, 1)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.offset = torch.randn(3)

    def forward(self, x):
        self.calls.add_(1)
        return {"y": self.layers(x) * self.calls + self.offset, "nothing": None}


@every_finish
def test_state_mutation_and_gradients_match_eager(finish):
    model = Stateful()
    program = finish(torch.export.export(model, (torch.randn(4, 3),)))
    eager, module = copy.deepcopy(model), ek.checked_module(program)
    assert module.state_dict().keys() == model.state_dict().keys()
    for x in vectors((4, 3), (4, 3), (4, 3)):
        results = module(x), eager(x)
        assert_same(*results)
        for result in results:
            result["y"].square().sum().backward()
        torch.testing.assert_close(module.state_dict(), eager.state_dict())
    assert_same(module.get_parameter("layers.1.weight").grad, eager.layers[1].weight.grad)
    assert program.constants["calls"] == 0


def test_it_is_an_ordinary_module():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    module = ek.checked_module(torch.export.export(model, (x,))).eval()
    assert module.weight is model.weight
    other = nn.Linear(3, 2)
    assert_same(torch.func.functional_call(module, other.state_dict(), (x,)), other(x))
    for duplicate in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        duplicate.load_state_dict(other.state_dict(), assign=True)
        assert_same(duplicate(x), other(x))
    assert_same(torch.export.export(module, (x,)).module()(x), model(x))
    assert type(module(x)) is torch.Tensor  # Exporting it has left no fake weights behind.
    assert_same(module(x), model(x))


def test_later_edits_of_the_program_do_not_reach_it():
    program = exported(lambda self, x: x.sin(), *vectors(2))
    module, x = ek.checked_module(program), torch.randn(2)
    next(node for node in program.graph.nodes if node.name == "sin").target = torch.cos
    program.graph_module.recompile()
    assert_same(module(x), x.sin())


@pytest.mark.parametrize("text", ["it's", 'say "hi"', "a\nb", "\\"])
def test_quotes_in_constants_and_keys(text):
    x = torch.randn(2)
    program = exported(lambda self, tree, word: tree[text] * len(word), {text: x}, text)
    assert_same(ek.checked_module(program)({text: x}, text), x * len(text))


def test_other_spellings():
    def forward(self, xs, scales):
        return xs[0] * scales["a"] - xs[1] * scales["b"]

    a, b = vectors(2, 2)
    module = ek.checked_module(exported(forward, [a, b], {"a": a + 1, "b": b + 1}))
    assert_same(module(scales={"b": a, "a": b + 2}, xs=(b, a)), b * (b + 2) - a * a)


def test_a_refused_call_runs_nothing():
    def forward(self, x):
        return x + self.calls.add_(1)

    model = module_of(forward, calls=nn.Buffer(torch.zeros(())))
    module = ek.checked_module(torch.export.export(model, (torch.ones(2),)))
    assert "axis 0 is 3" in error_text(module, torch.ones(3))
    assert module.calls == 0


@pytest.mark.parametrize(
    ("traced", "finish"),
    [
        ((0, 1, 2), "functional"),
        ((1, 2, 0), "functional"),
        ((2, 0, 1), "in-place"),
        ((0, 2, 1), "loaded"),
    ],
)
def test_any_strides_and_input_mutation_match_eager(traced, finish):
    def forward(self, x):
        x[0] *= 2
        return x.permute(*traced).contiguous().view(-1) + 1

    example = laid_out(torch.randn(2, 3, 4), traced)
    module = ek.checked_module(FINISHES[finish](exported(forward, example, shapes=[{0: DYNAMIC}])))

    @given(st.permutations(range(3)), st.sampled_from([1, 2]), st.integers(1, 4))
    def matches_eager(called, step, rows):
        x = torch.randn(rows, 3, 4)
        ours = laid_out(x, called, step)
        assert_same(module(ours), forward(None, x))
        assert_same(ours, x)

    matches_eager()


def test_channels_last_runs_unless_strict():
    program = exported(lambda self, img: img.contiguous().view(2, -1), torch.randn(2, 3, 4, 5))
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_same(ek.checked_module(program)(image), image.reshape(2, -1))
    strict = ek.checked_module(program, ek.InputContract.from_program(program, strict=True))
    assert "strides are" in error_text(strict, image)


def add_into(self, a, b):
    a.add_(1)
    return a + b


def test_overlapping_inputs_run_in_place_as_in_eager():
    module = ek.checked_module(exported(add_into, *vectors(3, 3)))
    x = torch.zeros(3)
    assert_same(module(x, x), torch.full((3,), 2.0))


def test_overlap_is_refused_where_a_write_would_be_missed():
    module = ek.checked_module(exported(add_into, *vectors(3, 3)).run_decompositions())
    x = torch.zeros(6)
    assert "b: shares memory with a, which the program mutates" in error_text(module, x[:3], x[2:5])
    assert not x.any()
    assert_same(module(x[::2], x[1::2]), torch.ones(3))
    assert x.tolist() == [1, 0, 1, 0, 1, 0]


@every_finish
def test_buffers_that_swap_values(finish):
    def forward(self, x):
        old = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(old)
        return x + old

    model = module_of(forward, a=nn.Buffer(torch.zeros(2)), b=nn.Buffer(torch.ones(2)))
    x = torch.zeros(2)
    module = ek.checked_module(finish(torch.export.export(model, (x,))))
    assert [module(x)[0].item() for _ in range(3)] == [0, 1, 0]


@every_finish
def test_control_flow_and_effects(finish, capfd):
    def forward(self, x):
        torch.ops.aten._print("ran")
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.ones(2)
    module = ek.checked_module(finish(exported(forward, x)))
    capfd.readouterr()
    assert_same((module(x), module(-x)), (x.sin(), x.cos()))
    assert capfd.readouterr().out.count("ran") == 2


def test_ignored_codes_reach_the_graph_where_they_can():
    program = exported(lambda self, x: x + 1, *vectors(2))
    contract = ek.InputContract.from_program(program, ignore=["size", "signature"])
    module = ek.checked_module(program, contract)
    assert_same(module(torch.ones(5), extra=1), torch.full((5,), 2.0))
    assert "missing argument" in error_text(module)


def test_the_contract_of_another_program_is_refused():
    program = exported(lambda self, x, k: x * k, *vectors(2), 2)
    other = ek.InputContract.from_program(exported(lambda self, x, k: x * k, *vectors(2), 3))
    with pytest.raises(ek.GraphError, match="it has k=3 where the program has k=2"):
        ek.checked_module(program, other)


@pytest.mark.parametrize("name", models.CASES)
def test_transformers(name):
    case = models.build(name, layers=1)
    module = ek.checked_module(case.export())
    assert module.state_dict().keys() == case.model.state_dict().keys()
    for batch, length in [(1, 1), (1, 9), (2, 7), (5, 20)]:
        inputs = case.inputs(batch, length)
        assert_same(module(**inputs), case.model(**inputs))
    first, value = next(iter(inputs.items()))
    rest = {key: inputs[key] for key in list(inputs)[1:]}
    assert_same(module(value, **rest), case.model(**inputs))
    for bad in (value.double(), value[0], value[:0]):
        assert f"  {first}: expected" in error_text(module, **{**inputs, first: bad})


def test_as_strided_keeps_the_addresses_of_a_sliced_example():
    def corner(self, x):
        return x.as_strided((2, 2), x.stride()) + 0

    module = ek.checked_module(exported(corner, torch.randn(3, 6)[:, :3]))
    sliced = torch.randn(3, 6)[:, :3]
    assert_same(module(sliced), sliced[:2, :2])
    assert "strides (3, 1), but the program calls as_strided" in error_text(module, sliced.clone())


def test_a_path_is_not_a_contract():
    with pytest.raises(TypeError, match=r"InputContract\.from_file"):
        ek.checked_module(exported(lambda self, x: x + 1, *vectors(2)), "contract.json")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, index: torch.vmap(torch.vmap(lambda row: row[index]))(x),
        lambda self, x, index: torch.func.jvp(lambda y: y[index] * 2, (x,), (x + 1,))[1],
        torch.autocast("cpu")(lambda self, x, index: (x @ x)[index]),
    ],
    ids=["vmap", "jvp", "autocast"],
)
def test_a_failure_inside_a_transform_or_autocast_leaves_the_block(forward):
    x, index = torch.ones(2, 2, 2), torch.tensor([0])
    module = ek.checked_module(exported(forward, x, index))
    with pytest.raises(IndexError):
        module(x, index + 5)
    assert not torch.is_autocast_enabled("cpu")
    torch.rand(1).requires_grad_()  # A transform that is still open refuses this.
    assert_same(module(x, index), forward(None, x, index))


def test_a_failure_inside_a_no_grad_block_leaves_grad_enabled():
    def forward(self, x, index):
        with torch.no_grad():
            return x[index]

    module = ek.checked_module(exported(forward, torch.ones(2), torch.tensor([0])))
    with pytest.raises(IndexError):
        module(torch.ones(2), torch.tensor([5]))
    assert torch.is_grad_enabled()
