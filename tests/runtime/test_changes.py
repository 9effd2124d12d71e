"""What is done to a checked module works as on the model, or is refused."""

import copy
import io
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import exportkit as ek
from tests.contract.support import COPIES, DYNAMIC, error_text, every_finish, exported, vectors
from tests.support import models
from tests.support.programs import assert_same, module_of, reloaded

SAVED = Path(__file__).parents[1] / "stored" / "saved"
X = torch.linspace(-1, 2, 12).view(4, 3)
every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


def checked(model, *args, finish=lambda program: program):
    return ek.checked_module(finish(torch.export.export(model, args or (X,))))


class Mixed(nn.Module):
    """A branch, an autocast block, a mutated buffer and a tensor that the graph makes."""

    def __init__(self):
        super().__init__()
        self.branch, self.cast, self.act = nn.Linear(3, 3), nn.Linear(3, 3), nn.ReLU()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = torch.cond(x.sum() > 0, lambda v: self.branch(v), lambda v: v.cos(), (x,))
        with torch.autocast("cpu"):
            z = self.cast(x)
        total = torch.zeros(3)
        total += self.calls
        return self.act(y) + total, z, x.clone(memory_format=torch.contiguous_format)


@pytest.fixture(scope="module")
def mixed():
    """The model, and its program in each form. Tests must leave both as they are."""
    model = Mixed()
    before = copy.deepcopy(model.state_dict())
    program = torch.export.export(model, (X,))
    yield model, [program, program.run_decompositions(), reloaded(program)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def pairs(mixed):
    model, programs = mixed
    return [(ek.checked_module(program), copy.deepcopy(model)) for program in programs]


def assert_agree(module, model):
    with torch.no_grad():
        for x in (X, -X):
            assert_same(module(x), model(x))


@every_copy
def test_a_copy_goes_on_from_where_the_module_was(mixed, duplicate):
    for module, model in pairs(mixed):
        assert_agree(module, model)
        assert_agree(duplicate(duplicate(module)), model)
        assert module.calls == 2


@every_copy
def test_a_copy_draws_new_numbers_and_keeps_no_grad_blocks(duplicate):
    def forward(self, x):
        with torch.no_grad():
            y = x * 2
        return torch.rand(2), y, torch.vmap(torch.sin)(x)

    module, x = duplicate(checked(module_of(forward))), X.clone().requires_grad_()
    first, second = module(x), module(x)
    assert not torch.equal(first[0], second[0])
    assert not first[1].requires_grad
    assert_same(first[2], x.sin())


@pytest.mark.parametrize(
    "change", [*COPIES.values(), nn.Module.double, reloaded], ids=[*COPIES, "cast", "loaded"]
)
def test_a_mutated_weight_stays_tied_to_its_view(change):
    weight = nn.Parameter(torch.zeros(4), requires_grad=False)
    head = nn.Buffer(weight.data[1:3])
    model = module_of(lambda self, x: (self.w.add_(1), x + self.head)[1], w=weight, head=head)
    program = ek.export(model, (torch.zeros(2),))
    is_loaded = change is reloaded
    module = ek.checked_module(change(program)) if is_loaded else change(ek.checked_module(program))
    x = torch.zeros(2, dtype=module.w.dtype)
    assert [module(x)[0].item() for _ in range(2)] == [1, 2]
    assert not weight.any()


@ek.register_dataclass
@dataclass
class Arranged:
    value: torch.Tensor
    order: torch.memory_format


def test_saving_a_module_whose_result_holds_a_memory_format():
    module = checked(module_of(lambda self, x: Arranged(x + 1, torch.channels_last)))
    assert COPIES["torch.save"](module)(X).order is torch.channels_last


def test_a_pickle_that_cannot_be_loaded_here_says_why():
    data = pickle.dumps(checked(module_of(lambda self, x: x.sin())), protocol=2)
    with pytest.raises(ek.UnsupportedError, match=r"torch\.ops\.aten\.sun\.default, which is not"):
        pickle.loads(data.replace(b"aten.sin", b"aten.sun"))
    module = checked(nn.ReLU())
    state = module.__getstate__()
    state["_exportkit"]["version"] += 1
    with pytest.raises(ek.FormatError, match="upgrade exportkit"):
        object.__new__(type(module)).__setstate__(state)


@pytest.mark.parametrize("name", ["module-1.pickle", "module-1.pt"])
def test_a_module_that_the_first_release_pickled(name):
    with (SAVED / name).open("rb") as file:
        module = torch.load(file, weights_only=False) if name.endswith("pt") else pickle.load(file)
    x, seen = torch.ones(2, 5).t(), torch.zeros(5, 2)
    assert_same((module(x, seen)["y"], seen), (x * 3, x))
    assert "rows must be between 1 and 8" in error_text(module, *vectors((9, 2), (9, 2)))
    module = COPIES["pickle"](module).eval().double()
    assert_same(module(x.double(), seen.double())["y"], x.double() * 6)


def test_the_first_releases_pickle_of_a_tensor_that_the_graph_makes():
    with pytest.warns(UserWarning, match="make it again from its program"):
        module = torch.load(SAVED / "total-1.pt", weights_only=False)
    assert [module(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [1, 1]]


def test_the_first_releases_pickle_of_repeated_layers_pickles_again():
    with pytest.warns(UserWarning, match="make it again from its program"):
        module = torch.load(SAVED / "repeated-1.pt", weights_only=False)
    assert_same(COPIES["pickle"](module)(X), torch.full((4, 3), 4.0))


def test_inference_mode(mixed):
    with torch.inference_mode():
        made = [(copy.deepcopy(module).cpu(), model) for module, model in pairs(mixed)]
    for module, _ in made:
        model = copy.deepcopy(mixed[0])
        assert_agree(module, model)
        with torch.inference_mode():
            assert_agree(module, model)
        assert_agree(module, model)


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.offset = torch.ones(3)

    def forward(self, x):
        with torch.autocast("cpu"):
            y = self.layer(x + torch.arange(3))
        return self.norm(y.float()) * torch.tensor([1.0, 2, 3]) + self.offset.to(x.device)


@every_finish
def test_moving_to_another_device_and_back(finish):
    model = Placed()
    module = checked(model, finish=finish).to("meta")
    assert module(X.to("meta")).is_meta
    assert "device is cpu" in error_text(module, X)
    assert not any(value.is_meta for value in model.state_dict().values())
    assert module.to_empty(device="cpu")(X).is_cpu


def test_constants_keep_their_values_on_the_meta_device():
    model = Placed()
    module = copy.deepcopy(checked(model).to("meta")).to_empty(device="cpu")
    module.load_state_dict(model.state_dict())
    assert_same(module(X), model(X))


def test_a_module_on_the_meta_device_runs_on_weights_that_it_is_given():
    model = module_of(lambda self, x: self.a(x) + torch.arange(3), a=nn.BatchNorm1d(3))
    module, state = checked(model).to("meta"), copy.deepcopy(model.state_dict())
    assert_same(torch.func.functional_call(module, state, (X,)), model(X))
    assert "device is cpu" in error_text(module, X)
    module.load_state_dict(state, assign=True)
    assert_same(module(X), model(X))


def test_a_map_location_moves_the_graph_and_the_contract():
    file = io.BytesIO()
    torch.save(checked(Placed()), file)
    module = torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False)
    assert module(X.to("meta")).is_meta


def test_a_module_without_weights_runs_wherever_it_has_been():
    module = checked(module_of(lambda self, x: x + torch.arange(3))).to("meta", torch.float64)
    assert module(X.to("meta", torch.float64)).is_meta
    assert_same(module(X), X + torch.arange(3))


@every_finish
def test_a_cast(finish):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    module = nn.Sequential(checked(model, finish=finish)).double()
    assert_same(module(X.double()), copy.deepcopy(model).double()(X.double()))
    assert "dtype is float32" in error_text(module, X)
    assert module.float()(X).dtype is model[0].weight.dtype is torch.float32


def test_converting_one_layer_or_the_memory_format_leaves_the_model_alone():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 2)), torch.ones(1, 2, 3, 3)
    module = checked(model, x).to(memory_format=torch.channels_last)
    assert not module.get_parameter("0.weight").is_contiguous()
    assert_same(module(x), model(x))
    checked(model, x).get_submodule("0").half()
    assert model[0].weight.is_contiguous()
    assert model[0].weight.dtype is model[0].bias.dtype is torch.float32


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.a(x).float(), "torch.float32 built in"),
        (lambda self, x: self.a(x) + torch.finfo(x.dtype).eps, "torch.finfo"),
        (lambda self, x: self.a(x) + torch.tensor([0.1], dtype=x.dtype), "its constant"),
    ],
)
def test_a_cast_that_the_graph_cannot_follow_is_refused(forward, reason):
    model = module_of(forward, a=nn.Linear(3, 3))
    program = torch.export.export(model, (X,))
    module = ek.checked_module(program)
    for each in (module, module.a):
        with pytest.raises(ek.UnsupportedError, match=f"{reason}.*cast the model and export it"):
            each.double()
    assert_same(module(X), model(X))
    lenient = ek.checked_module(program, ek.InputContract.from_program(program, ignore=["dtype"]))
    assert lenient.double().a.weight.dtype is torch.float64


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("layer", "has_modes"),
    [
        (nn.BatchNorm1d(3), True),
        (nn.InstanceNorm1d(3, track_running_stats=True), True),
        (nn.Dropout(), True),
        (nn.Dropout1d(), True),
        (nn.RReLU(), True),
        (Attention(2, 1, dropout=0.5), True),
        (nn.BatchNorm1d(3, track_running_stats=False), False),
        (nn.InstanceNorm1d(3), False),
        (nn.Dropout(0), False),
        (Attention(2, 1), False),
        (module_of(lambda self, x: x.bernoulli(0.5)), False),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else None,
)
def test_eval_is_refused_only_for_an_op_in_training_mode(layer, has_modes):
    model, x = nn.Sequential(layer), torch.rand(4, 3, 2)
    program = torch.export.export(model.train(), (x,))
    for module in map(ek.checked_module, (program, program.run_decompositions())):
        if has_modes:
            with pytest.raises(ek.UnsupportedError, match=r"call eval\(\) on the model"):
                module.eval()
        assert module.train(has_modes).training is has_modes
    assert not checked(model.eval(), x).eval().training


def test_modes_of_a_branch_and_of_one_layer():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda v: self.drop(v), lambda v: v.cos(), (self.a(x),))

    module = checked(module_of(forward, drop=nn.Dropout(), a=nn.Linear(3, 3)))
    with pytest.raises(ek.UnsupportedError, match="dropout"):
        module.eval()
    assert not module.a.eval().training
    with pytest.raises(ek.UnsupportedError, match="batch_norm"):
        checked(nn.Sequential(nn.BatchNorm1d(3))).get_submodule("0").eval()


def test_train_warns_of_an_op_in_eval_mode():
    module = checked(nn.Sequential(nn.BatchNorm1d(3)).eval())
    assert not module.training
    with pytest.warns(UserWarning, match="recorded in eval mode"):
        module.train()


def test_new_layers_in_a_branch_and_in_a_block(mixed):
    for module, model in pairs(mixed):
        old = module.cast
        for name, layer in [("branch", nn.Linear(3, 3)), ("cast", nn.Linear(3, 3))]:
            module.set_submodule(name, layer)
            model.set_submodule(name, layer)
        module.act = nn.ReLU()
        assert_agree(module, model)
        assert_agree(COPIES["pickle"](module), model)
        module.cast, model.cast = old, mixed[0].cast
        module.calls.copy_(model.calls)
        assert_agree(module, model)


def block(conv=None, norm=None, last=None):
    layers = conv or nn.Conv1d(4, 4, 3, padding=1), norm or nn.BatchNorm1d(4), last or nn.GELU()
    return nn.Sequential(*layers)


@every_finish
def test_a_new_block_must_compute_what_the_old_one_did(finish):
    x = torch.randn(2, 4, 5)
    module = checked(nn.Sequential(block()), x, finish=finish)
    refused = {
        "0.0.stride was": block(nn.Conv1d(4, 4, 3, padding=1, stride=2)),
        "0.0.padding_mode was": block(nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")),
        "0.0.bias is missing": block(nn.Conv1d(4, 4, 3, padding=1, bias=False)),
        "does not have the shape": block(nn.Conv1d(4, 4, 1, padding=1)),
        "0.1.eps was": block(norm=nn.BatchNorm1d(4, eps=0.1)),
        r"call train\(\) on it": block().eval(),
        "0.2.approximate was": block(last=nn.GELU("tanh")),
        "is now a torch.nn.modules.activation.ReLU": block(last=nn.ReLU()),
        "the model had no 0.3": block().append(nn.ReLU()),
        "0.2 is missing": block()[:2],
    }
    for reason, new in refused.items():
        with pytest.raises(ek.UnsupportedError, match=reason):
            module.set_submodule("0", new)
    module.set_submodule("0", new := block())
    eager = copy.deepcopy(new)
    assert_same(module(x), eager(x))
    torch.testing.assert_close(new.state_dict(), eager.state_dict())
    new[0].register_forward_hook(print)
    with pytest.raises(ek.UnsupportedError, match=r"0\.0 has a hook"):
        module(x)


def test_a_frozen_layer_cannot_be_replaced():
    module = checked(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), finish=ek.freeze)
    with pytest.raises(ek.UnsupportedError, match=r"0\.weight is frozen"):
        module.set_submodule("0", nn.Linear(3, 3))


def test_a_layer_that_left_no_op_cannot_be_replaced():
    module = checked(nn.Sequential(nn.Linear(3, 3, bias=False), nn.Identity()))
    with pytest.raises(ek.UnsupportedError, match="does not show that 1 was"):
        module.add_module("1", nn.ReLU())
    with pytest.raises(ek.UnsupportedError, match=r"no use for 0\.bias"):
        module.set_submodule("0", nn.Linear(3, 3))
    module.head = nn.Linear(3, 3)  # The model would not call it either.
    delattr(module, "0")
    with pytest.raises(ek.UnsupportedError, match="the graph needs 0, which is gone"):
        module(X)


@every_finish
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Linear(3, 3, bias=False), "bias"),
        (nn.Conv1d(4, 3, 1, bias=False), "bias"),
        (nn.BatchNorm1d(3, affine=False).eval(), "weight"),
    ],
    ids=["linear", "conv", "norm"],
)
def test_a_new_weight_that_the_graph_would_miss_is_refused(layer, name, finish):
    module = checked(nn.Sequential(layer), finish=finish)
    holder, new = module.get_submodule("0"), nn.Parameter(torch.ones(3))
    for add in (holder.__setattr__, holder.register_parameter, holder.register_buffer):
        with pytest.raises(ek.UnsupportedError, match=rf"would not use 0\.{name}"):
            add(name, new)
    assert not hasattr(holder, name)
    holder.unused = new  # The model would not read it either.
    assert_same(module(X), layer(X))


def test_pruning_and_parametrizations(mixed):
    for module, model in pairs(mixed):
        for each in (module, model):
            prune.l1_unstructured(each.cast, "weight", 0.5)
            parametrize.register_parametrization(each.branch, "bias", nn.Tanh())
            each.cast.weight_mask[0] = 0  # Only the hook carries this to the weight.
        assert_agree(module, model)
        for each in (module, model):
            prune.remove(each.cast, "weight")
        assert_agree(module, model)


def test_a_pruned_root_trains():
    module = checked(nn.Linear(3, 3))
    prune.l1_unstructured(module, "weight", 0.5)
    for _ in range(2):
        module(X).sum().backward()
    assert torch.equal(module.weight_orig.grad != 0, module.weight_mask.bool())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_that_would_never_run_is_refused(kind):
    module = checked(nn.Sequential(nn.Linear(3, 3)))
    with pytest.raises(ek.UnsupportedError, match="would never run"):
        getattr(module.get_submodule("0"), f"register_{kind}_hook")(print)
    getattr(module, f"register_{kind}_hook")(print).remove()


@pytest.mark.parametrize("name", ["0", "1"])
def test_changing_one_of_two_tied_layers(name):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    module, eager = checked(model), copy.deepcopy(model)
    for each in (module, eager):
        prune.l1_unstructured(each.get_submodule(name), "weight", 0.5)
    assert_same(module(X), eager(X))


@pytest.mark.parametrize("is_copy", [False, True])
def test_pruning_for_good_keeps_a_tie(is_copy):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    module, eager = checked(model), copy.deepcopy(model)
    module = copy.deepcopy(module) if is_copy else module
    before = module.get_parameter("0.weight")
    for each in (module, eager):
        prune.remove(prune.l1_unstructured(each.get_submodule("0"), "weight", 0.5), "weight")
    assert_same(module(X), eager(X))
    assert model[0].weight.all()
    assert (module.get_parameter("0.weight") is before) is is_copy  # An optimizer may hold it.


def test_untying_what_the_graph_cannot_tell_apart_is_refused():
    weight = nn.Parameter(torch.ones(3))
    module = checked(module_of(lambda self, x: x * self.a + self.b, a=weight, b=weight))
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    assert_same(module(X), X + 1)
    module.a = nn.Parameter(torch.zeros(3))
    with pytest.raises(ek.UnsupportedError, match="were one tensor at export"):
        module(X)


def test_a_transformer():
    case = models.build(models.NAMES[0], layers=1)
    inputs = case.inputs(2, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        module = COPIES["torch.save"](ek.checked_module(case.export())).eval()
    assert_same(module(**inputs), case.model(**inputs))


@every_finish
def test_it_compiles_as_one_graph(finish):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    compiled = torch.compile(checked(model, finish=finish), backend="eager", fullgraph=True)
    assert_same(compiled(X), model(X))


def test_a_stale_contract_adds_to_the_programs_own():
    def mean(self, x):
        return x.sum(1) / x.shape[1]

    old = exported(mean, torch.ones(2, 8), shapes=[{1: torch.export.Dim("seq", min=1, max=64)}])
    new = exported(mean, torch.ones(2, 8), shapes=[{0: DYNAMIC}])
    module = ek.checked_module(new, ek.InputContract.from_program(old))
    for each in (module, COPIES["pickle"](module)):
        assert_same(each(x=torch.ones(2, 8)), torch.ones(2))
        assert "ignore=['size']" in error_text(each, torch.ones(2, 16))
        assert "ignore=" not in error_text(each, torch.ones(3, 8))
    lenient = ek.checked_module(new, ek.InputContract.from_program(old, ignore=["size"]))
    assert_same(lenient(torch.ones(2, 16)), torch.full((2,), 2.0))


def test_a_stale_order_of_parameters_does_not_swap_arguments():
    example = {"a": torch.ones(2), "b": torch.zeros(2)}
    old = ek.export(module_of(lambda self, a, b: a - b), (), example)
    new = ek.export(module_of(lambda self, b, a: a - b), (), example)
    module = ek.checked_module(new, ek.InputContract.from_program(old))
    assert_same(module(torch.zeros(2), torch.ones(2)), torch.ones(2))


def test_a_new_bias_for_attention_is_refused():
    attention = nn.MultiheadAttention(4, 2, bias=False).eval()
    module = ek.checked_module(ek.export(attention, tuple(torch.randn(3, 2, 4))))
    with pytest.raises(ek.UnsupportedError, match="would not use in_proj_bias"):
        module.in_proj_bias = nn.Parameter(torch.ones(12))


def test_a_new_buffer_may_have_the_name_of_an_argument_that_is_no_weight():
    program = ek.export(module_of(lambda self, x: x.clamp(min=0)), (torch.ones(2),))
    module = ek.checked_module(program)
    module.register_buffer("max", torch.zeros(()))
    assert module(torch.ones(2)).tolist() == [1, 1]
