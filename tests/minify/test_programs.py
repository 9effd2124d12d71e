"""`minify` on exported programs: state, dynamic shapes and control flow."""

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

import exportkit as ek
from tests.minify.support import export, has, has_nan, minify, ops_in
from tests.support.models import build
from tests.support.programs import assert_sound, module_of, reloaded

X = torch.tensor([[0.5, -1.0, 2.0], [1.5, 0.25, -3.0]])
BOTH_AXES = [{0: Dim("n"), 1: Dim("m")}]


def assert_inputs_match(candidate, args):
    """Each symbol is some input's size, and the sizes of all inputs follow from those."""
    fakes = [node.meta["val"] for node in candidate.graph.find_nodes(op="placeholder")]
    pairs = []
    for fake, real in zip(fakes[len(fakes) - len(args) :], args, strict=True):
        is_tensor = isinstance(real, torch.Tensor)
        pairs += zip(fake.shape, real.shape, strict=True) if is_tensor else [(fake, real)]
    pairs = [(size.node.expr, real) for size, real in pairs if isinstance(size, torch.SymInt)]
    known = {size: real for size, real in pairs if size.is_Symbol}
    assert set(free_symbols(fakes)) <= set(known)
    assert all(size.subs(known) == real for size, real in pairs)


def test_only_the_needed_weights_are_kept():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    program = torch.export.export(model, (X,))
    result = minify(reloaded(program), has("layer_norm"))
    assert list(result.reduced.state_dict) == ["1.weight", "1.bias"]
    assert torch.equal(result.args[0], model[0](X))
    assert str(result) == (
        "1 of 3 ops left after 4 calls\n\n"
        "  p_1_weight: f32[4] = weight 1.weight\n"
        "  p_1_bias: f32[4] = weight 1.bias\n"
        "  linear: f32[2, 4] = input\n"
        "  layer_norm = aten.layer_norm.default(linear, [4], p_1_weight, p_1_bias, 1e-05, False)"
        "  # 1\n"
        "  return layer_norm"
    )


def test_other_inputs_are_checked_and_may_be_keywords():
    model = module_of(lambda self, x, *, shift, flag: (x + shift).log().cos() if flag else x)
    program = torch.export.export(model, (X,), {"shift": X * 0 + 9, "flag": True})
    result = minify(program, has_nan, (X,), kwargs={"flag": True, "shift": X * 0})
    assert ops_in(result.reduced) == ["log"]
    with pytest.raises(ek.InputError, match="dtype"):
        ek.minify(program, has_nan, (X.double(),), kwargs={"flag": True, "shift": X})
    program.example_inputs = None
    with pytest.raises(ek.InputError, match="no example inputs"):
        ek.minify(program, has_nan)


@pytest.mark.parametrize("functional", [False, True])
def test_mutated_state_and_inputs_stay_as_they_were(functional):
    def forward(self, x):
        self.count.add_(1)
        x.mul_(2)
        return (self.norm(x) * self.count).sin()

    x = X.clone()
    program = export(
        forward, x, count=torch.nn.Buffer(torch.ones(())), norm=torch.nn.BatchNorm1d(3)
    )
    program = program.run_decompositions() if functional else program
    before = {name: value.clone() for name, value in program.state_dict.items()}

    def counts(candidate, args):
        module = candidate.module()
        start = float(getattr(module, "count", 0))
        module(*args)
        return float(getattr(module, "count", 0)) > start

    result = minify(program, counts)
    assert (result.ops, result.args, list(result.reduced.state_dict)) == (1, (), ["count"])
    assert torch.equal(x, X)
    assert all(torch.equal(program.state_dict[name], value) for name, value in before.items())


def test_one_of_several_results():
    def forward(self, x):
        values, indices = x.cos().max(dim=1)
        first, second = x.split(1)
        return values.sin() + first.sum(), (indices * 2, second)

    program = export(forward, X)
    result = minify(program, has("max"))
    assert [node.name for node in result.reduced.graph.nodes][:2] == ["cos", "max_1"]
    assert len(result.reduced.graph_signature.output_specs) == 1
    assert minify(program, has("mul")).args[0].dtype == torch.int64


def test_effect_tokens():
    def forward(self, x):
        torch.ops.aten._print("")
        return x.sin().cos()

    program = export(forward, X).run_decompositions()
    assert program.graph_signature.input_tokens
    # torch cannot save a program that has nothing to return, so one more op stays.
    assert ops_in(minify(program, has("_print")).reduced) == ["_print", "sin"]


def sizes(self, x):
    flat = x.cos().reshape(x.shape[0] * x.shape[1]).sin()
    return torch.cat([flat, flat]).erf().view(2, x.shape[0], -1).tanh()


@pytest.mark.parametrize(
    ("kind", "op"), [("program", "erf"), ("loaded", "view"), ("graph", "erf"), ("graph", "reshape")]
)
def test_dynamic_shapes(op, kind):
    if kind == "graph":
        subject = make_fx(lambda x: sizes(None, x), tracing_mode="symbolic", pre_dispatch=True)(X)
    else:
        subject = export(sizes, X, dynamic_shapes=BOTH_AXES)
        subject = reloaded(subject) if kind == "loaded" else subject

    def fails(candidate, args):
        assert_inputs_match(candidate, args)
        return op in ops_in(candidate)

    assert ops_in(minify(subject, fails, (X,)).reduced) == [op]


def test_a_reduced_program_is_still_dynamic_and_the_subject_learns_no_guard():
    program = export(lambda self, x: x.cos().sin().tanh(), X, dynamic_shapes=BOTH_AXES)

    def specialize(candidate, args):
        int(next(iter(candidate.graph.nodes)).meta["val"].shape[0])
        return "sin" in ops_in(candidate)

    result = ek.minify(program, specialize, progress=False)
    assert_sound(result.reduced)
    assert result.reduced.module()(torch.ones(5, 7))[0].shape == (5, 7)
    assert len(free_symbols(next(iter(program.graph.nodes)).meta["val"])) == 2


def test_sizes_that_are_read_from_data():
    def forward(self, x):
        picked = x.nonzero().sin()
        torch._check(picked.shape[0] > 1)
        return picked.cos()[1]

    assert ops_in(minify(export(forward, X), has("sin")).reduced) == ["sin"]


def branching(self, x):
    def taken(x):
        return (x.cos() * 2).sum(0).log().expand(2, 3).tanh(), x + 1

    def other(x):
        return x.erf().neg().abs(), x - 1

    first, second = torch.cond(x.sum() > 0, taken, other, (x.exp(),))
    return first * second


@pytest.fixture(scope="module")
def branches():
    return export(branching, X)


def test_a_branch_is_lifted_out(branches):
    assert ops_in(minify(branches, has_nan).reduced) == ["log"]
    assert ops_in(minify(branches, has("neg")).reduced) == ["neg"]


def test_branches_are_reduced_where_the_failure_needs_the_cond(branches):
    result = minify(branches, has("cond", "log"))
    assert ops_in(result.reduced) == ["cond", "log", "tanh", "abs"]


def test_a_branch_that_raises():
    def forward(self, x, index):
        return torch.cond(x.sum() > 0, lambda: x.cos()[index].sin(), lambda: x[:1].clone()).abs()

    program = export(forward, X, torch.tensor([0]))
    fails = ek.raises_same_error(lambda candidate, args: candidate.module())
    result = ek.minify(program, fails, (X, torch.tensor([5])), progress=False)
    assert ops_in(result.reduced) == ["index"]


def looping(self, x):
    def body(step, x):
        return step + 1, (x.abs().log() - 1).neg().neg() + (2 - step).sqrt()

    return torch.while_loop(lambda step, x: step < 5, body, (torch.tensor(0), x.exp()))[1].cos()


def test_the_round_of_a_loop_that_goes_wrong_is_lifted_out():
    result = minify(export(looping, X), has_nan)
    assert ops_in(result.reduced) == ["sqrt"]
    assert result.args[0] == -1


def test_a_step_that_makes_a_loop_endless_is_not_taken():
    def forward(self, x):
        return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))

    result = minify(export(forward, X), has("while_loop"))
    assert ops_in(result.reduced) == ["while_loop", "sum", "lt", "add"]


def test_an_assertion_stands_alone():
    program = export(lambda self, x: x.sin().to(torch.float64).cos(), X)
    assert minify(program, has("_assert_tensor_metadata")).ops == 1


def test_the_body_of_a_map_is_reduced_in_place():
    def forward(self, xs, y):
        return torch._higher_order_ops.map(lambda x: (x.cos() + y).sin().tanh(), xs).abs()

    result = minify(export(forward, X, X[0].clone()), has("map_impl", "sin"))
    assert ops_in(result.reduced) == ["map_impl", "sin"]


def test_a_round_of_a_loop_that_reads_a_buffer_stands_alone():
    def forward(self, xs):
        return torch._higher_order_ops.map(lambda x: (x * self.gain).sin(), xs).abs()

    result = minify(export(forward, X, gain=torch.nn.Buffer(X + 1)), has("mul"))
    assert (ops_in(result.reduced), len(result.args)) == (["mul"], 2)


def test_a_region_without_grad_is_opened():
    def forward(self, x):
        y = x.sin()
        with torch.no_grad():
            y = y.cos().tanh()
        return y.erf()

    program = export(forward, X)
    assert "wrap_with_set_grad_enabled" in ops_in(program)
    assert ops_in(minify(program, has("tanh")).reduced) == ["tanh"]


def low_precision(x):
    with torch.autocast("cpu"):
        return (x @ x.t()).sin().float()


def block_inside_no_grad(self, x):
    with torch.no_grad():
        return low_precision(x.cos()) + 1


def no_grad_inside_block(self, x):
    with torch.autocast("cpu"), torch.no_grad():
        return (x @ x.t()).sin().float() + 1


def block_inside_block(self, x):
    with torch.autocast("cpu"):
        square = x @ x.t()
        with torch.autocast("cpu", enabled=False):
            return (square.float() @ square.float()).sin() + 1


def branch_inside_block(self, x):
    with torch.autocast("cpu"):
        return torch.cond(x.sum() > 0, lambda x: (x @ x.t()).sin(), lambda x: x @ x.t(), (x,)) + 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("forward", "needed"),
    [
        pytest.param(block_inside_no_grad, [], marks=pytest.mark.slow),
        (block_inside_no_grad, ["wrap_with_autocast"]),
        pytest.param(no_grad_inside_block, [], marks=pytest.mark.slow),
        (block_inside_block, []),
        pytest.param(block_inside_block, ["wrap_with_autocast"], marks=pytest.mark.slow),
        (branch_inside_block, []),
    ],
)
def test_candidates_record_their_true_dtypes_at_any_depth_of_autocast(forward, needed):
    wanted = [*needed, "matmul", "sin"]

    def fails(candidate, args):
        recorded = [node.meta["val"].dtype for node in candidate.graph.output_node().args[0]]
        assert recorded == [output.dtype for output in candidate.module()(*args)]
        return has(*wanted)(candidate, args)

    result = ek.minify(export(forward, X), fails, progress=False)
    assert ops_in(result.reduced) == wanted
    assert_sound(result.reduced)


@pytest.mark.slow
def test_a_real_model_with_dynamic_shapes():
    program = build("vit", layers=1).export()
    result = ek.minify(program, has("scaled_dot_product_attention"), progress=False)
    assert ops_in(result.reduced) == ["scaled_dot_product_attention"]
    assert_inputs_match(result.reduced, result.args)
    assert_sound(result.reduced)
    assert not result.reduced.state_dict
