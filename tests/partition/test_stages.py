import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim

import exportkit as ek
from tests.support import models
from tests.support.programs import assert_same, assert_sound, module_of, output_types, reloaded

X = torch.arange(12.0).reshape(3, 4) - 5
ALL = slice(None)
ROWS = ({0: Dim("rows", max=64)},)


def export(forward, *args, shapes=None, strict=False, **attributes):
    model = module_of(forward, **attributes)
    args = copy.deepcopy(args or (X,))
    return model, torch.export.export(model, args, dynamic_shapes=shapes, strict=strict)


def at(*names):
    return lambda node: node.name in names


def chained(stages, module=torch.export.ExportedProgram.module):
    """The stages as one function. Like a pipeline, it hands on copies of contiguous tensors."""
    first, *later = map(module, stages)

    def run(*args, **kwargs):
        values = first(*args, **kwargs)
        for stage in later:
            assert type(values) is tuple
            assert all(value.is_contiguous() for value in values)
            values = stage(*(value.detach().clone() for value in values))
        return values

    return run


def split(program, cuts, check=slice(1, 2)):
    """The stages. Soundness is slow to check, so it is asked of those that a test is about."""
    stages = ek.split_program(program, cuts)
    for stage in stages[check]:
        assert_sound(stage)
    return stages


def assert_runs_like(stages, model, *args):
    """The stages match eager, live and loaded, and pass their own contracts."""
    for variant in (stages, [stages[0], *map(reloaded, stages[1:])]):
        assert_same(chained(variant, ek.checked_module)(*args), model(*args))
    assert_same(chained(stages)(*args), model(*args))


def test_values_that_skip_a_stage_pass_through_it():
    def forward(self, batch, *, scale, flag):
        hidden = self.a(batch["x"])
        return {"out": [self.c(self.b(hidden)) + hidden * scale, batch["x"]], "flag": flag}

    model = module_of(forward, **{name: nn.Linear(4, 4) for name in "abc"}, unused=nn.Linear(1, 1))
    args, kwargs = ({"x": X},), {"scale": -X, "flag": True}
    program = torch.export.export(model, args, kwargs)
    first, middle, last = stages = split(program, ["c", "b"], ALL)
    assert first.call_spec.in_spec == program.call_spec.in_spec
    assert last.call_spec.out_spec == program.call_spec.out_spec
    assert middle.graph_signature.user_inputs == ("batch_x", "scale", "linear")
    assert [list(stage.state_dict) for stage in stages] == [
        [f"{name}.weight", f"{name}.bias"] for name in "abc"
    ]
    assert last.state_dict["c.weight"] is program.state_dict["c.weight"]
    assert_same(chained(stages)(*args, **kwargs), model(*args, **kwargs))


def test_tied_weights_are_in_each_stage_that_uses_them():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    ids = torch.tensor([1, 4])
    stages = split(torch.export.export(model, (ids,)), ["1", "2"])
    assert [len(stage.state_dict) for stage in stages] == [1, 0, 1]
    assert_same(chained(stages)(ids), model(ids))


def square(self, x):
    n = x.shape[0]
    return (x @ x.t()).flatten().sin().view(n, n)


def forgotten(self, x):
    n = x.shape[0]
    return x.sum().sin() * torch.arange(n * n + 1) / (n / 2)


@pytest.mark.parametrize(
    ("forward", "shapes", "rows"),
    [
        (square, ROWS, 1),
        (forgotten, ROWS, 5),
        (forgotten, ({0: 3 * Dim("third", min=1, max=9)},), 9),
        (lambda self, x: x[: x.shape[0] // 2].neg().sin() + 1, ({0: Dim.DYNAMIC},), 9),
    ],
    ids=["n*n", "no tensor has it", "derived", "n//2"],
)
def test_sizes_cross_a_cut(forward, shapes, rows):
    model, program = export(forward, torch.randn(6, 4), shapes=shapes)
    assert_runs_like(split(program, at("sin")), model, torch.randn(rows, 4))


def test_a_dynamic_int_crosses_a_cut():
    model, program = export(
        lambda self, x, n: (x.neg().sin().repeat(n, 1), n), X, 3, shapes=(None, Dim.DYNAMIC)
    )
    assert_runs_like(split(program, at("sin")), model, X, 5)


@pytest.mark.parametrize("strict", [False, True])
def test_each_stage_has_the_guards_and_ranges_of_its_own_sizes(strict):
    def forward(self, pair):
        x, y = pair
        assert x.shape[0] % 3 == 0
        assert y.shape[0] != 5
        return (x + y.sum()).sin()

    shapes = ([{0: Dim.DYNAMIC(max=30)}, {0: Dim.DYNAMIC}],)
    _, program = export(forward, [X.repeat(2, 1), X[0]], shapes=shapes, strict=strict)
    first, second = split(program, at("sin"))
    with pytest.raises(AssertionError, match="!= 5"):
        first.module()([X, torch.ones(5)])
    for stage in (second, reloaded(second)):
        stage.module()(torch.ones(9, 4))
        with pytest.raises(AssertionError, match="% 3"):
            stage.module()(torch.ones(4, 4))
        contract = ek.InputContract.from_program(stage)
        assert [v.code for v in contract.violations(torch.ones(4, 4))] == ["guard"]
        assert [v.code for v in contract.violations(torch.ones(33, 4))] == ["range"]


def not_five(x):
    return (x * (2 if x.shape[0] != 5 else 3)).sin()


DYNAMIC = {0: Dim.DYNAMIC}


@pytest.mark.parametrize(
    ("forward", "args", "shapes"),
    [
        (lambda self, *rest: not_five(rest[1]), (-X, X), [(None, DYNAMIC)]),
        (lambda self, a, *args: not_five(args[0]), (-X, X), [None, (DYNAMIC,)]),
        (lambda self, args: not_five(args[0][1]), ([[-X, X]],), [[[None, DYNAMIC]]]),
        (lambda self, d: not_five(d["a]b"]), ({"a]b": X},), [{"a]b": DYNAMIC}]),
    ],
    ids=["*rest", "*args", "named args", "bracket in a key"],
)
@pytest.mark.parametrize("has_examples", [True, False])
def test_a_guard_reaches_a_later_stage_however_it_is_spelled(forward, args, shapes, has_examples):
    _, program = export(forward, *args, shapes=shapes)
    if not has_examples:
        program.example_inputs = None
    _, second = ek.split_program(program, at("sin"))
    contract = ek.InputContract.from_program(second)
    assert not contract.violations(torch.ones(4, 4))
    assert [v.code for v in contract.violations(torch.ones(5, 4))] == ["guard"]


@pytest.mark.long
@pytest.mark.parametrize("shapes", [None, ROWS], ids=["static", "dynamic"])
@pytest.mark.parametrize("device", ["cuda:3", "mps", "meta"])
def test_a_program_for_a_device_that_is_not_here(device, shapes):
    def forward(self, x):
        total = (x * self.count.add_(1)).t().sin().sum()
        return total.cos() * torch.ones(x.shape[0], device=x.device)

    with FakeTensorMode():
        x, count = torch.empty(3, 4, device=device), torch.empty(1, device=device)
    program = torch.export.export(
        module_of(forward, count=nn.Buffer(count)), (x,), None, dynamic_shapes=shapes
    )
    stages = ek.split_program(program, at("sin", "cos"))
    for stage in stages:
        stage.run_decompositions().validate()
        assert {example.device for example in stage.example_inputs[0]} == {x.device}
    assert stages[1].example_inputs[0][0].shape == (4, 3)
    assert output_types(stages[2]) == output_types(program)


def test_examples_are_real_even_while_a_fake_mode_is_active():
    model, program = export(lambda self, x: x.neg().sin())
    with ek.detect_fake_mode(program):
        stages = ek.split_program(program, at("sin"))
    assert_sound(stages[1])
    assert_runs_like(stages, model, X)


@pytest.mark.parametrize("strict", [False, True])
def test_a_stage_has_its_own_mutated_state_tied_as_it_was(strict):
    def forward(self, x):
        y = x.neg().sin()
        self.whole.add_(1)
        return y * self.part * self.fixed

    whole = torch.zeros(2, 4)
    state = {"whole": whole, "again": whole, "part": whole[1], "fixed": X}
    model, program = export(forward, strict=strict, **{k: nn.Buffer(v) for k, v in state.items()})
    stages = ek.split_program(program, at("sin"))
    results = [chained(stages)(X) for _ in range(2)]
    assert not program.state_dict["whole"].any()
    assert stages[1].state_dict["fixed"] is program.state_dict["fixed"]
    assert_same(results, [model(X) for _ in range(2)])


def test_a_stride_that_depends_on_data_does_not_cross():
    def forward(self, x):
        picked = x.t()[:, x[:, 0] > -9].contiguous()
        torch._check(picked.shape[1] > 0)
        return picked[:, 0].sin()

    model, program = export(forward)
    assert_same(chained(ek.split_program(program, at("sin")))(X), model(X))


def test_a_loaded_program_whose_dims_have_names():
    model = module_of(square)
    stages = split(reloaded(ek.export(model, (X,), dynamic_shapes=ROWS)), at("sin"))
    assert ek.InputContract.from_program(reloaded(stages[1])).dims["rows"].max == 64
    assert_same(chained(stages)(X[:2]), model(X[:2]))


def test_a_cut_between_an_op_and_its_items():
    model, program = export(lambda self, x: (pair := x.max(0))[0] * pair[1])
    stages = split(program, at("getitem"))
    assert stages[1].graph_signature.user_inputs == ("getitem", "getitem_1")
    assert_same(chained(stages)(X), model(X))


def test_a_view_that_relies_on_the_strides_of_what_crosses():
    model, program = export(lambda self, x: (x.t() * 2).t().view(-1), shapes=ROWS)
    assert_runs_like(split(program, at("t_1")), model, X.repeat(2, 1))


def test_gradients_flow_through_a_stage_that_writes_its_input():
    model, program = export(lambda self, x: self.linear(x).relu_().sum(), linear=nn.Linear(4, 2))
    first, second = (stage.module() for stage in split(program, at("relu_")))
    (sent,) = first(X)
    received = sent.detach().requires_grad_()
    second(received).backward()
    actual = torch.autograd.grad(sent, model.linear.weight, received.grad)
    assert_same(actual, torch.autograd.grad(model(X), model.linear.weight))


@pytest.mark.parametrize("decomposed", [False, True])
def test_each_stage_updates_its_own_buffers_and_the_first_its_input(decomposed):
    def forward(self, x):
        total = self.total.add_(x.add_(1))
        return self.norm(x) + total

    model, program = export(forward, total=nn.Buffer(X * 0), norm=nn.BatchNorm1d(4))
    model = copy.deepcopy(model)
    stages = split(program.run_decompositions() if decomposed else program, ["norm"], ALL)
    ours, theirs = X.clone(), X.clone()
    for _ in range(2):
        assert_same((chained(stages)(ours), ours), (model(theirs), theirs))
    assert_same(stages[0].state_dict["total"], model.total)
    assert_same(stages[1].state_dict["norm.running_var"], model.norm.running_var)
    sent = stages[0].module()(ours)
    assert stages[0].state_dict["total"].data_ptr() not in [value.data_ptr() for value in sent]


def test_effects_stay_in_order(capfd):
    def forward(self, x):
        torch.ops.aten._print("one")
        x = x.sin().cos().tan()
        torch.ops.aten._print("two")
        return x

    model, program = export(forward)
    stages = split(program.run_decompositions(), at("cos", "tan"), slice(2, 3))
    assert [len(stage.graph_signature.input_tokens) for stage in stages] == [1, 0, 1]
    expected = model(X)
    capfd.readouterr()
    assert_same(chained(stages)(X), expected)
    assert capfd.readouterr().out.split() == ["one", "two"]


def test_branches_and_data_dependent_sizes_inside_a_stage():
    def forward(self, x):
        total = x[x > 0].sum()
        return torch.cond(total.sin() > 0, lambda x: x * x.shape[0], torch.neg, (x,))

    model, program = export(forward, shapes=ROWS)
    first, second = stages = split(program, at("sin"))
    assert [len(list(stage.graph_module.children())) for stage in (first, second)] == [0, 2]
    for x in (X, torch.ones(2, 4)):
        assert_same(chained(stages)(x), model(x))


def test_a_stage_that_needs_nothing_from_the_one_before():
    model, program = export(lambda self, x: (x.sin(), self.w.cos())[1], w=nn.Parameter(X))
    assert_runs_like(split(program, at("cos"), ALL), model, X)


def test_a_static_stage_of_a_program_with_guards_can_be_decomposed():
    def forward(self, x):
        return (not_five(x), self.w.cos())[1]

    model, program = export(forward, shapes=[DYNAMIC], w=nn.Parameter(X))
    assert_runs_like(split(program, at("cos")), model, X)


def buffer_on_both_sides(self, x):
    y = (x * self.count).sin()
    self.count.add_(y.sum())
    return y


def view_of_a_buffer(self, x):
    view = self.count.view(1)
    return view.add_(x.sin().sum())


def two_names(self, x):
    y = x.neg()
    row = y[0]
    row.add_(x.sin()[0])
    return y


def tangent_of_sine(self, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent


@torch.library.custom_op("test_stages::draw", mutates_args=())
def draw(limit: int) -> int:
    return int(torch.randint(limit, ()))


draw.register_fake(lambda limit: torch.library.get_ctx().new_dynamic_size())


@pytest.mark.parametrize(
    ("forward", "decomposed", "message"),
    [
        (buffer_on_both_sides, False, "'count' is mutated and used on both sides"),
        (buffer_on_both_sides, True, "'count' is mutated and used on both sides"),
        (view_of_a_buffer, False, "'view' may share memory with 'count'"),
        (two_names, False, "'select' may share memory with 'neg', and 'add_' writes"),
        (lambda self, x: x.add_(x.neg().sin()), False, "'add_' changes the input 'x'"),
        (lambda self, x: x.add_(x.neg().sin()), True, "'add' changes the input 'x'"),
        (
            lambda self, x: ((t := x.t()).sin(), t.as_strided([2], [1])),
            False,
            "how 't' lies in memory",
        ),
        (lambda self, x: x[x > 0].sin(), False, "its size depends on tensor values"),
        (lambda self, x: x.sum().item() * x.sin(), False, "it depends on tensor values"),
        (lambda self, x: torch.vmap(lambda row: row.neg().sin())(x), False, "a mode of its own"),
        (tangent_of_sine, False, "a mode of its own"),
        (lambda self, x: (x + (n := draw(9))).sin() + n, False, "'draw' is used after the cut"),
    ],
)
def test_refused_cuts(forward, decomposed, message):
    _, program = export(forward, count=nn.Buffer(torch.zeros(())))
    with pytest.raises(ek.GraphError, match=f"cannot cut at 'sin': .*{message}"):
        ek.split_program(program.run_decompositions() if decomposed else program, at("sin"))


@pytest.fixture(scope="module")
def named():
    def forward(self, x):
        x = self.skip(self.embed(x))
        with torch.no_grad():
            x = self.frozen(x)
        return self.layers[1](self.layers[0](x))

    blocks = [nn.Sequential(nn.Tanh(), nn.ReLU()) for _ in range(3)]
    layers = nn.ModuleList(blocks[1:])
    return export(forward, embed=nn.Tanh(), skip=nn.Identity(), frozen=blocks[0], layers=layers)


def test_names_of_containers_and_of_blocks_that_are_subgraphs(named):
    model, program = named
    stages = split(program, ["frozen", "layers"])
    assert [len(stage.graph.find_nodes(op="get_attr")) for stage in stages] == [0, 1, 0]
    assert_same(chained(stages)(X), model(X))
    assert len(ek.split_program(program, "layers.1")) == 2
    (whole,) = ek.split_program(program, [])
    assert_sound(whole, like=program)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["layer.1"], "no submodule is named 'layer.1'; did you mean layers.1"),
        (["embed"], "starts where the program does"),
        (["layers", "layers.0"], "'layers.0': it starts where 'layers' does"),
        (["skip"], "it has no node of its own"),
        (["frozen.1"], "starts inside the subgraph"),
    ],
)
def test_names_that_start_no_stage(named, names, message):
    with pytest.raises(ek.GraphError, match=message):
        ek.split_program(named[1], names)


def test_arguments_of_the_wrong_type(named):
    with pytest.raises(TypeError, match="export the model first"):
        ek.split_program(named[0], ["layers"])
    with pytest.raises(TypeError, match="submodule names"):
        ek.split_program(named[1], [1])


def test_a_cut_inside_a_shared_body_opens_only_that_call():
    blocks = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU()) for _ in range(6)]
    model = nn.Sequential(*blocks)
    program = ek.deduplicate_subgraphs(torch.export.export(model, (X,)))
    before = str(program)
    stages = split(program, ["2.1", "4.0"])
    assert [len(stage.graph.find_nodes(op="get_attr")) for stage in stages] == [2, 1, 2]
    assert [next(iter(stage.state_dict)) for stage in stages] == [
        "0.0.weight",
        "2.1.weight",
        "4.0.weight",
    ]
    assert_same(chained(stages, ek.checked_module)(X), model(X))
    assert str(program) == before


def test_a_frozen_resnet():
    case = models.build("resnet", layers=1)
    stages = split(ek.freeze(case.export(dynamic=False)), ["encoder.stages.1.layers.0.shortcut"])
    inputs = case.inputs(2, 0)
    assert_same(chained(stages)(**inputs), case.model(**inputs), rtol=1e-4, atol=1e-4)
