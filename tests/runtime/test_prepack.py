"""`prepack=True` gives eager's results, at every size and after every change of a weight."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.utils import prune

import exportkit as ek
from exportkit._torch.kernels.packed import has_kernels
from tests.support.generated import recipes
from tests.support.programs import assert_same, module_of
from tests.support.properties import examples

pytestmark = pytest.mark.skipif(not has_kernels(torch.float32), reason="torch has no oneDNN here")

ACTIVATIONS = [
    F.relu,
    torch.relu_,
    F.gelu,
    nn.GELU("tanh"),
    F.silu,
    torch.sigmoid,
    torch.tanh_,
    F.hardswish,
]
# What a block does with its input `x` and the result `y` of its layer.
ENDINGS = {
    "nothing": lambda x, y, f: y,
    "activation": lambda x, y, f: f(y),
    "residual": lambda x, y, f: f(y + x),
    "residual in place": lambda x, y, f: f(y.add_(x)),
    "into the input": lambda x, y, f: f(x.add_(y)),
    "input read later": lambda x, y, f: f(x + y) * x,
    "result read later": lambda x, y, f: f(y) + y,
    "scaled": lambda x, y, f: torch.add(y, x, alpha=2),
    "broadcast": lambda x, y, f: y + x[:1],
    "view kept": lambda x, y, f: (lambda view: f(y + x) + view)(x[:]),
}


def ops_of(module, *args):
    with torch.no_grad(), torch.profiler.profile() as profile:
        module(*args)
    return [event.name for event in profile.events() if event.cpu_parent is None]


def packed_ops(module, *args):
    return [
        name for name in ops_of(module, *args) if name.startswith("mkl") and "reorder" not in name
    ]


blocks = st.tuples(
    st.sampled_from(list(ENDINGS)), st.sampled_from(ACTIVATIONS), st.booleans(), st.integers(0, 2)
)


@examples(5)
@given(
    st.lists(blocks, min_size=2, max_size=4),
    st.booleans(),
    st.sampled_from(["exported", "frozen", "decomposed"]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
)
def test_a_packed_network_equals_eager_at_every_size(blocks, is_convolution, form, dtype):
    def layer(bias, variant):
        if not is_convolution:
            return nn.Linear(8, 8, bias)
        return nn.Conv2d(
            8, 8, 3, padding=1 + variant % 2, dilation=1 + variant % 2, groups=2**variant, bias=bias
        )

    def forward(self, x):
        for (ending, activation, *_), each in zip(blocks, self.layers, strict=True):
            x = ENDINGS[ending](x, each(x), activation)
        return x

    def inputs(batch, size):
        shape = (batch, 8, size, 5) if is_convolution else (batch, size, 8)
        return torch.randn(shape).to(dtype)

    model = module_of(forward, layers=nn.ModuleList(layer(*x[2:]) for x in blocks)).to(dtype).eval()
    shapes = ["batch _ size _" if is_convolution else "batch size _"]
    with torch.no_grad():
        program = ek.export(model, (inputs(3, 4),), dynamic_shapes=shapes)
        change = {"frozen": ek.freeze, "decomposed": type(program).run_decompositions}
        module = ek.checked_module(change.get(form, lambda same: same)(program), prepack=True)
        assert len(packed_ops(module, inputs(3, 4))) == len(blocks) * has_kernels(dtype)
        tolerance = 1e-4 if dtype is torch.float32 else 0.15
        for size in [(3, 4), (2, 1), (1, 7), (5, 2), (2, 9), (3, 4)]:
            x = inputs(*size)
            if size == (5, 2):
                x[0, 0, 0] = torch.nan
            if not module.contract.violations(x):
                own = x.clone()
                assert_same((module(own), own), (model(x), x), rtol=tolerance, atol=tolerance)


@examples(3)
@given(recipes(size=(2, 6)))
def test_generated_programs_run_as_they_do_unpacked(recipe):
    program, results = recipe.export(), []
    for prepack in (False, True):
        module, args = ek.checked_module(program, prepack=prepack), recipe.inputs()
        torch.manual_seed(0)
        with torch.no_grad():
            results.append((module(*args), args, dict(module.state_dict())))
    assert_same(*results, rtol=2e-2, atol=2e-2)


def network():
    layers = nn.Conv2d(2, 4, 3), nn.SiLU(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval()


X = torch.randn(2, 2, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def program():
    return ek.export(network(), (X,), dynamic_shapes="batch ...")


@pytest.fixture
def pair(program):
    """A model, and a prepacked module that shares its weights."""
    model, own = network(), ek.copy_program(program)
    own.state_dict.update(model.named_parameters())
    return model, ek.checked_module(own, prepack=True)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "one element through data": lambda layer: layer.weight.data.view(-1)[-1].fill_(9),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(0.5),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.flip(0)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
    "loaded": lambda layer: layer.load_state_dict(
        {k: v + 1 for k, v in layer.state_dict().items()}
    ),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "shared": lambda layer: layer.weight.share_memory_().add_(1),
    "bias": lambda layer: layer.bias.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_never_stale(pair, change):
    model, module = pair
    twin = copy.deepcopy(model)
    assert_same(module(X), twin(X))
    for name in "03":
        for each in (module, twin):
            CHANGES[change](each.get_submodule(name))
        assert_same(module(X), twin(X))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_modules_both_see_a_write_to_their_model(mode):
    with mode():
        model = network()
        program = ek.export(model, (X,))
        modules = [ek.checked_module(program, prepack=True) for _ in range(2)]
        for _ in range(2):
            model[3].weight.data.mul_(2)
            assert_same([module(X) for module in modules], [model(X)] * 2)


def test_it_packs_when_it_is_built_and_keeps_few_forms(pair):
    model, module = pair
    model(X)
    assert list(module.state_dict()) == list(model.state_dict())
    assert not [name for name in ops_of(module, X) if "reorder" in name or "silu" in name]
    counts = [len(packed_ops(module, torch.ones(n, 2, 4, 4))) for n in (3, 4, *[5] * 8)]
    assert counts == [2, 2, *[1] * 7, 2] or not torch.backends.mkl.is_available()


def test_gradients_and_transforms_run_unpacked(pair):
    model, module = pair
    assert_same(*(torch.autograd.grad(each(X).sum(), model[0].weight) for each in pair))
    for mode in (torch.autocast("cpu"), nullcontext()):
        with torch.no_grad(), mode:
            assert_same(module(X), model(X))
    with torch.no_grad():
        assert_same(*(torch.vmap(each)(X.expand(3, -1, -1, -1, -1)) for each in pair))
        assert_same(*(torch.func.jvp(each, (X,), (X,)) for each in pair))
        assert_same(torch.compile(module, backend="eager", fullgraph=True)(X), model(X))


@torch.no_grad()
def test_copies_casts_and_files(pair, program, tmp_path):
    model, module = pair
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        module(X)
        other.get_submodule("3").weight.zero_()
        assert len(packed_ops(other, X)) == 2 and not torch.equal(other(X), model(X))
        assert not [name for name in ops_of(module, X) if "reorder" in name]
    assert_same(module.double()(X.double()), model.double()(X.double()))
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = ek.load(tmp_path / "model.pt2", prepack=True)
    assert len(packed_ops(loaded, X)) == 2
    assert_same(loaded(X), program.module()(X))


@torch.no_grad()
def test_an_uncounted_write_to_a_large_weight_is_found():
    model, x = nn.Linear(128, 64), torch.ones(2, 128)
    module = ek.checked_module(ek.export(model, (x,)), prepack=True)
    model.weight.data.mul_(2)
    assert_same(module(x), model(x), rtol=1e-4, atol=1e-4)
    model.weight.data[40, 1] += 1
    with pytest.warns(RuntimeWarning, match="may have used its old values"):
        results = [module(x) for _ in range(256)]
    assert_same(results[-1], model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_uncounted_elements_that_trade_places_are_found():
    model, x = nn.Linear(128, 64), torch.randn(2, 128)
    module = ek.checked_module(ek.export(model, (x,)), prepack=True)
    model.weight.data[1, [5, 6]] = model.weight.data[1, [6, 5]]
    with pytest.warns(RuntimeWarning, match="may have used its old values"):
        results = [module(x) for _ in range(256)]
    assert_same(results[-1], model(x), rtol=1e-4, atol=1e-4)


# The kernel size, stride, padding and dilation, and then the input's height and width.
ONEDNN_FAULTS = {
    "windows in the padding": (((3, 1), 2, (0, 1), (1, 3)), (5, 1)),
    "windows that step over the input": (((3, 1), (3, 1), (4, 0), 3), (1, 20)),
    "one strided column": ((3, (1, 2), (2, 1), 1), (2, 1)),
}


@pytest.mark.parametrize(("options", "size"), ONEDNN_FAULTS.values(), ids=ONEDNN_FAULTS)
@torch.no_grad()
def test_convolutions_that_onednn_gets_wrong_run_unpacked(options, size):
    model, x = nn.Conv2d(1, 2, *options), torch.randn(2, 1, *size)
    module = ek.checked_module(ek.export(model, (x,)), prepack=True)
    assert not packed_ops(module, x)
    assert_same(module(x), model(x))


@torch.no_grad()
def test_a_weight_that_is_passed_as_a_written_input_is_not_stale():
    def forward(self, x, scratch):
        scratch.mul_(2)
        return self.layer(x)

    model, x = module_of(forward, layer=nn.Linear(4, 4)), torch.randn(2, 4)
    module = ek.checked_module(ek.export(model, (x, torch.ones(4, 4))), prepack=True)
    assert packed_ops(module, x, torch.ones(4, 4))
    assert_same(module(x, model.layer.weight), model.layer(x))


@torch.no_grad()
def test_weights_of_another_shape_give_eager_s_result_or_its_error(pair):
    model, module = pair
    module(X)
    for each in pair:
        each.get_submodule("3").bias = nn.Parameter(torch.ones(1))
    assert_same(module(X), model(X))
    module.get_submodule("3").weight = nn.Parameter(torch.ones(1, 20))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(X)


@torch.no_grad()
def test_a_weight_that_is_tied_to_a_written_buffer_is_not_stale():
    def forward(self, x):
        self.scratch.mul_(2)
        return self.layer(x)

    model = module_of(forward, layer=nn.Linear(4, 4), scratch=nn.Buffer(torch.ones(4, 4)))
    module = ek.checked_module(ek.export(model, (X[0, 0],)), prepack=True)
    for each in (model, module):
        each.scratch = torch.ones(4, 4)
        each.layer.weight = nn.Parameter(each.scratch)
    assert_same(module(X[0, 0]), model(X[0, 0]))


@pytest.mark.parametrize(
    "change", [ek.copy_program, torch.export.ExportedProgram.run_decompositions]
)
@pytest.mark.parametrize("name", ["first", "second"])
@torch.no_grad()
def test_a_layer_reads_its_own_weight_once_it_is_untied(name, change):
    layers = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    model, x = module_of(lambda self, x: self.second(self.first(x)), **layers), X[0, 0]
    model.second.weight = model.first.weight
    module = ek.checked_module(change(ek.export(model, (x,))), prepack=True)
    for each in (model, module):
        each.get_submodule(name).weight = nn.Parameter(torch.eye(4))
    assert len(packed_ops(module, x)) == 2
    assert_same(module(x), model(x))


def test_an_activation_may_turn_an_integer_product_into_floats():
    x = torch.eye(2, dtype=torch.int64)
    model = module_of(lambda self, x: torch.mm(x, self.table).sigmoid(), table=nn.Buffer(x + 1))
    assert_same(ek.checked_module(ek.export(model, (x,)), prepack=True)(x), model(x))


SUMS = {
    "new": lambda self, x: self.offset + self.layer(x),
    "into the result": lambda self, x: self.layer(x).add_(self.offset),
    "into the other": lambda self, x: self.offset.tanh().add_(self.layer(x)),
}


@pytest.mark.parametrize("forward", SUMS.values(), ids=SUMS)
@torch.no_grad()
def test_a_sum_with_a_buffer_that_was_cast_has_eager_s_dtype(forward):
    model = module_of(forward, layer=nn.Linear(4, 4), offset=nn.Buffer(torch.ones(4, 4)))
    module = ek.checked_module(ek.export(model, (X[0, 0],)), prepack=True)
    for dtype in (torch.float64, torch.float16):
        model.offset = module.offset = model.offset.to(dtype)
        assert_same(module(X[0, 0]), model(X[0, 0]))


@pytest.mark.parametrize(
    ("layer", "x", "others"),
    [
        (nn.Linear(4, 4), X[0, 0], [X[0, 0].to_sparse(), X[0, 0, 0]]),
        (nn.Conv2d(2, 4, 3), X.contiguous(memory_format=torch.channels_last), [X[0]]),
    ],
    ids=["linear", "convolution"],
)
@torch.no_grad()
def test_inputs_whose_layout_or_rank_is_ignored(layer, x, others):
    model = nn.Sequential(layer, nn.GELU())
    program = ek.export(model, (x,))
    contract = ek.InputContract.from_program(program, ignore=["layout", "rank", "size"])
    module = ek.checked_module(program, contract, prepack=True)
    for each in (x, *others):
        assert_same(module(each), model(each))


@torch.no_grad()
def test_a_trace_records_the_ordinary_ops_and_a_default_device_is_no_trace(pair):
    _, module = pair
    assert "mkl" not in make_fx(module, pre_dispatch=True)(X).code
    with torch.device("cpu"):
        assert len(packed_ops(module, X)) == 2


@torch.inference_mode()
def test_weights_that_are_loaded_in_inference_mode_count_their_writes(tmp_path):
    with torch.inference_mode(False):
        model, x = nn.Linear(128, 64), torch.ones(2, 128)
        torch.export.save(ek.export(model, (x,)), tmp_path / "model.pt2")
    module = ek.load(tmp_path / "model.pt2", prepack=True)
    for each in (model, module):
        each.weight[40, 1] += 1
    assert_same(module(x), model(x), rtol=1e-4, atol=1e-4)
