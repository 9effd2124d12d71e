"""What `torch.export.export` does to a model, refuses or loses, and `export` does not."""

import contextlib
import enum
import functools
import warnings

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import exportkit as ek
from exportkit._tensors.rehearsal import rehearse_and_run
from exportkit._torch.interception import intercepting
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples

X = torch.tensor([3.0, 5.0])


class Helper:
    def __init__(self):
        self.table, self.uses = None, 0


class Lazy(nn.Module):
    shared = {}  # noqa: RUF012

    def __init__(self, inner=None):
        super().__init__()
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("count", torch.zeros(2))
        self.register_buffer("kept", torch.ones(2))
        self.inner, self.helper, self.history, self.offset = inner, Helper(), [], torch.zeros(2)

    @functools.cached_property
    def ramp(self):
        return torch.arange(2.0)

    def forward(self, x, fails=False):
        if self.table is None:
            self.table = torch.arange(2.0).cos()
            self.register_buffer("late", self.table * 2)
            self.helper.table = self.shared["table"] = self.table + 1
        if self.inner is not None:
            self.count = self.count + 1
            x = self.inner(x)
        self.helper.uses += 1
        self.history.append(x)
        x = x * self.table + self.late + self.helper.table + self.ramp + self.offset.add_(5)
        assert not fails
        return x * self.kept + self.count


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("fails", [False, True])
def test_a_model_that_caches_is_left_as_it_was(fails):
    Lazy.shared.clear()
    model, x = Lazy(Lazy()), X.clone()
    before = [set(vars(model)), list(model._buffers), list(model._forward_hooks)]
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        program = ek.export(model, (X, fails))
    assert [set(vars(model)), list(model._buffers), list(model._forward_hooks)] == before
    for each in (model, model.inner):
        assert (each.table, each.history, each.shared) == (None, [], {})
        assert (vars(each.helper), each.offset.tolist()) == (vars(Helper()), [0, 0])
    if not fails:
        module, fresh = ek.checked_module(program), Lazy(Lazy())
        for _ in range(2):
            assert_same(module(x), fresh(x))
        assert (x.tolist(), module.kept.tolist()) == (X.tolist(), [1, 1])


def test_a_module_as_an_input():
    model, layer = module_of(lambda self, layer, x: layer(x)), nn.Linear(2, 3)
    program = ek.export(model, (layer, X))
    assert program.graph_signature.user_inputs == ("layer_weight", "layer_bias", "x")
    assert_same(program.module()(layer, X), layer(X))
    with pytest.raises(ek.InputError, match="no dynamic_shapes where an input is a module"):
        ek.export(model, (layer, torch.ones(4, 2)), dynamic_shapes={"x": "n _"})


@pytest.mark.parametrize(
    "forward",
    [lambda x: x.contiguous().mul_(2) + x, lambda x: x.t().view(-1), lambda x: x.view(-1)],
    ids=["writes a copy", "views as it lies", "views as if contiguous"],
)
def test_a_transposed_example(forward):
    def transposed():
        return torch.arange(6.0).view(3, 2).t()

    module = ek.checked_module(ek.export(module_of(lambda self, x: forward(x)), (transposed(),)))
    try:
        expected = forward(transposed())
    except RuntimeError:
        expected = forward(transposed().contiguous())
    assert_same(module(transposed()), expected)


def test_a_transposed_example_gives_a_program_for_ordinary_tensors():
    model, x = module_of(lambda self, x: x.t().reshape(-1)), torch.randn(4, 3)
    program = ek.export(model, (torch.ones(3, 4).t(),))
    assert_same(program.run_decompositions().module()(x), model(x))


SMALL = {
    "plain": lambda x: x * 2,
    "harmless branch": lambda x: x.sum() if x.shape[0] > 1 else x.sum(0),
    "branch": lambda x: x + 1 if x.shape[0] > 1 else x * 2,
    "emptiness": lambda x: x.sum() if x.numel() else torch.tensor(-1.0),
    "truth": lambda x: x.sum() if x.shape[0] - 1 else x.sum() * 2,
    "fraction": lambda x: x * 2 if x.shape[0] / 2 < 1 else x + 1,
    "cut": lambda x: x[:2].sum() / x[:2].shape[0],
    "squeeze": lambda x: x.sum() + x.squeeze().dim(),
    "at least one": lambda x: x.sum() / max(x.shape[0], 1),
    "at most two": lambda x: x.sum() + min(2, x.shape[0]),
    "squeeze in place": lambda x: x.sum() + (x + 1).squeeze_().dim(),
    "differences": lambda x: x[1:] - x[:-1],
}
ALWAYS_GENERAL = ("plain", "harmless branch", "differences")


@examples(12)
@example("squeeze in place", 4, "n")
@example("at least one", 4, "n")
@example("at most two", 4, "n")
@given(
    st.sampled_from(list(SMALL)),
    st.sampled_from([0, 1, 4]),
    st.sampled_from(["n", Dim("n", min=1), Dim.DYNAMIC(min=1)]),
)
def test_a_small_size_is_right_or_refused(name, size, dim):
    size = size if dim == "n" else max(size, 1)
    forward = SMALL[name]
    model = module_of(lambda self, x: forward(x))
    with warnings.catch_warnings(record=True):
        try:
            program = ek.export(model, (torch.ones(size),), dynamic_shapes=[[dim]])
        except Exception:
            assert name not in ALWAYS_GENERAL[:2] and (size < 2 or name in ("truth", "differences"))
            return
    module = ek.checked_module(reloaded(program))
    for n in (0, 1, 2, 5):
        x = torch.randn(n)
        try:
            assert_same(module(x), forward(x))
        except ek.InputError:
            assert n != size and not (n and name in ALWAYS_GENERAL[:2])


def test_a_branch_at_size_one_is_named_and_stays_refused():
    model, shapes = module_of(lambda self, x: SMALL["branch"](x)), [[Dim("n", min=1)]]
    with pytest.raises(ek.UnsupportedError, match=r"Where n is 1.* compares sizes at .*traps\.py"):
        ek.export(model, (torch.ones(1),), dynamic_shapes=shapes)
    with pytest.warns(UserWarning, match="it needs n >= 2"):
        program = ek.export(model, (torch.ones(3),), dynamic_shapes=shapes)
    for variant in (program, program.run_decompositions()):
        with pytest.raises(AssertionError, match=">= 2"):
            variant.module()(torch.ones(1))


@pytest.mark.parametrize("size", [1, 4])
def test_a_derived_dim_works_at_one(size):
    model, n = module_of(lambda self, x, y: x.view(3, -1) * y), Dim("n", min=1, max=8)
    args, one = (torch.randn(3 * size), torch.randn(size)), (torch.randn(3), torch.randn(1))
    program = ek.export(model, args, dynamic_shapes=[[3 * n], [n]])
    for module in (program.module(), ek.checked_module(reloaded(program))):
        assert_same(module(*one), model(*one))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {"proj_size": 2, "bias": False, "batch_first": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"num_layers": 2, "nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_layer_keeps_a_dynamic_length(layer, options):
    model = layer(4, 3, **options).eval()
    shapes = ["batch time _" if model.batch_first else "time batch _"]
    program = ek.export(
        model, (torch.randn(5, 6, 4),), dynamic_shapes=shapes, dims={"time": (1, 50)}
    )
    for variant in (
        program.run_decompositions({}),
        program.run_decompositions(),
        reloaded(program),
    ):
        for x in (torch.randn(9, 7, 4), torch.randn(2, 2, 4)):
            assert_same(ek.checked_module(variant)(x), model(x))


class Plain(enum.Enum):
    A, B = 1, 2


class Number(enum.IntEnum):
    A, B = 1, 2


class Text(str, enum.Enum):
    A, B = "a", "bb"


@pytest.mark.parametrize("strict", [False, True])
def test_strings_in_the_result_survive_saving(strict, tmp_path):
    def forward(self, x):
        return "cat", {"y": x + 1, "it's": ['"\n']}

    program = ek.export(module_of(forward), (X,), strict=strict)
    assert_sound(program)
    for variant in (program, program.run_decompositions(), ek.freeze(program)):
        torch.export.save(variant, tmp_path / "text.pt2")
        result = ek.load(tmp_path / "text.pt2")(X)
        assert_same(result, forward(None, X))
        assert type(result[0]) is str
    assert ek.InputContract.from_file(tmp_path / "text.pt2").outputs["output[0]"].value == "cat"


@pytest.mark.parametrize("kind", [Plain, Number, Text])
def test_an_enum_argument_survives_saving(kind, tmp_path):
    model = module_of(lambda self, modes, x: x + list(kind).index(modes["first"]) + 1)
    program = ek.export(model, ({"first": kind.B}, X), dynamic_shapes={"x": "n ..."})
    if kind is not Text:
        assert_same(torch.export.unflatten(program)({"first": kind.B}, X), X + 2)
    assert_sound(program)
    torch.export.save(program.run_decompositions(), tmp_path / "enum.pt2")
    module = ek.load(tmp_path / "enum.pt2")
    assert_same(module({"first": kind.B}, X), X + 2)
    for contract in (module.contract, ek.InputContract.from_file(tmp_path / "enum.pt2")):
        for other in (kind.A, kind.B.value, None):
            assert [each.code for each in contract.violations({"first": other}, X)] == ["value"]


def test_an_argument_at_its_default_can_be_left_out(tmp_path):
    def forward(self, x, axes=(0,), bias=None, *, gain=2.0, shift=0, mode=Plain.A):
        return x.sum(axes) * gain + shift

    given = {"bias": None, "gain": 2.0, "shift": 1, "mode": Plain.A}
    program = ek.export(module_of(forward), (X, (0,)), given)
    torch.export.save(program, tmp_path / "defaults.pt2")
    contract = ek.InputContract.from_json(
        ek.InputContract.from_file(tmp_path / "defaults.pt2").to_json()
    )
    assert contract.bind(X, shift=1) == ((X, (0,)), given)
    assert ek.checked_module(ek.freeze(program))(X, shift=1, gain=2.0) == 17
    with pytest.raises(ek.InputError, match=r"^1 problem.*\n\n  shift: missing"):
        contract.bind(X)
    assert "bind() and checked_module fill it in" in contract.violations(X, shift=1)[0].message
    stock = ek.InputContract.from_program(torch.export.export(module_of(forward), (X, (0,)), given))
    assert ek.diff(stock, contract).ok and not ek.diff(contract, stock).ok


def test_a_rehearsed_op_with_a_bad_index_does_not_start():
    x = torch.zeros(2)
    with intercepting(rehearse_and_run):
        x.scatter_add_(0, torch.tensor([1, 0]), X)
        with pytest.raises(RuntimeError, match="out of bounds"):
            x.scatter_add_(0, torch.tensor([0, 2]), X)  # By itself, it would write to x[0] first.
    assert x.tolist() == [5, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_trying_out_a_small_size_leaves_the_gpu_working():
    model = module_of(lambda self, x, edges: x[edges].sum() + (x.shape[0] > 1))
    args = X.cuda(), torch.tensor([1, 0, 1]).cuda()
    program = ek.export(model, args, dynamic_shapes={"x": "n"})
    assert ek.checked_module(program)(*args).item() == 14


def test_a_gradient_that_torch_does_not_record_is_refused():
    model = module_of(lambda self, x: x + torch.func.grad(lambda x: x.sin().sum())(x))
    x, other = torch.randn(2, 3)
    with pytest.raises(ek.UnsupportedError, match=r"has no values.*make_fx"):
        ek.export(model, (x,))
    with pytest.raises(ek.UnsupportedError, match="has no values"):
        ek.checked_module(torch.export.export(model, (x,)))
    assert_same(ek.checked_module(ek.export(make_fx(model)(x), (x,)))(other), model(other))
