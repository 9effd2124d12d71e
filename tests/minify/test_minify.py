"""What `minify` finds in plain graph modules, and how it treats its caller."""

import itertools
import math

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import exportkit as ek
from tests.minify.support import (
    aten,
    calls_in,
    chain,
    export,
    feeds,
    has,
    has_nan,
    minify,
    ops_in,
)
from tests.support.programs import module_of
from tests.support.properties import examples

X = torch.tensor([0.5, -1.0, 2.0])
SIN, ERF, ATAN = aten.sin.default, aten.erf.default, aten.atan.default
few = examples(10)
FILLERS = {
    "tanh": lambda g, a, b: g.call_function(aten.tanh.default, (a,)),
    "add": lambda g, a, b: g.call_function(aten.add.Tensor, (a, b)),
    "mul_": lambda g, a, b: g.call_function(aten.mul_.Tensor, (a, 0.5)),
    "view": lambda g, a, b: g.call_function(aten.view.default, (a, [3])),
    "sort": lambda g, a, b: torch.fx.Proxy(g.call_function(aten.sort.default, (a,)))[0].node,
    "sum": lambda g, a, b: g.call_function(
        aten.sub.Tensor, (a, g.call_function(aten.mean.default, (b,)))
    ),
}


@st.composite
def graphs(draw, planted):
    """Ops of many sorts on two inputs. Each planted op is applied once, in this order."""
    steps = draw(st.lists(st.sampled_from(list(FILLERS)), min_size=len(planted), max_size=24))
    places = st.lists(
        st.integers(0, len(steps) - 1), min_size=len(planted), max_size=len(planted), unique=True
    )
    plants = dict(zip(sorted(draw(places)), planted, strict=True))
    graph = Graph()
    values = [graph.placeholder("x"), graph.placeholder("y")]
    for position, step in enumerate(steps):
        first, second = draw(st.sampled_from(values[::-1])), draw(st.sampled_from(values))
        if position in plants:
            values.append(graph.call_function(plants[position], (first,)))
        else:
            values.append(FILLERS[step](graph, first, second))
    graph.output((values[-1], *draw(st.lists(st.sampled_from(values), max_size=3))))
    return GraphModule({}, graph)


def inputs():
    return X.clone(), X.flip(0)


def assert_nothing_spare(result):
    assert result.finished
    assert all(node.users for node in result.reduced.graph.find_nodes(op="placeholder"))
    assert len(result.reduced.graph.output_node().args[0]) <= 1


@few
@given(st.data(), st.integers(1, 3))
def test_exactly_the_planted_ops_are_left(data, count):
    names = ["sin", "erf", "atan"][:count]
    result = minify(data.draw(graphs([SIN, ERF, ATAN][:count])), has(*names), inputs())
    assert ops_in(result.reduced) == names
    assert result.finished
    assert all(node.users for node in result.reduced.graph.find_nodes(op="placeholder"))


@few
@given(graphs([SIN, ERF]).filter(lambda module: feeds("sin", "erf")(module, ())))
def test_two_connected_ops_end_up_side_by_side(module):
    result = minify(module, feeds("sin", "erf"), inputs())
    assert ops_in(result.reduced) == ["sin", "erf"]
    assert_nothing_spare(result)


@few
@given(graphs([SIN]))
def test_an_op_gets_the_value_that_it_had_in_the_whole_graph(module):
    class Watch(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is SIN:
                self.operand = args[0].clone()
            return super().call_function(target, args, kwargs)

    def operand(candidate, args):
        watch = Watch(candidate)
        watch.run(*(arg.clone() for arg in args))
        return watch.operand

    wanted = operand(module, inputs())

    def fails(candidate, args):
        return "sin" in ops_in(candidate) and torch.equal(operand(candidate, args), wanted)

    result = ek.minify(module, fails, inputs(), progress=False)
    assert ops_in(result.reduced) == ["sin"]
    assert [arg.tolist() for arg in result.args] == [wanted.tolist()]


@st.composite
def places(draw):
    """The length of a chain, and two places in it."""
    length = draw(st.integers(2, 2 ** draw(st.integers(2, 7))))
    return length, *sorted(draw(st.sets(st.integers(0, length - 1), min_size=2, max_size=2)))


@examples(15)
@given(places(), st.sampled_from(["one op", "two ops", "connected ops"]))
@example((128, 40, 100), "one op")
@example((128, 0, 127), "two ops")
@example((128, 63, 64), "connected ops")
def test_calls_grow_with_the_logarithm(place, failure):
    length, first, second = place
    halvings = math.ceil(math.log2(length))
    fails, left, most_calls = {
        "one op": (has("sin"), ["sin"], halvings + 4),
        "two ops": (has("sin", "erf"), ["sin", "erf"], 2 * halvings + 12),
        "connected ops": (feeds("sin", "erf"), ["sin", "erf"], 2 * halvings + 12),
    }[failure]
    asked = []

    def counted(candidate, args):
        asked.append(None)
        return fails(candidate, args)

    result = ek.minify(chain(length, {first: SIN, second: ERF}), counted, (X,), progress=False)
    assert ops_in(result.reduced) == left
    assert result.calls == len(asked) <= most_calls


@few
@given(graphs([SIN, ERF]), st.sampled_from([SIN, ERF]))
def test_a_large_error_is_not_traded_for_the_rounding_of_other_ops(module, wrong):
    class Rough(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = target(*args, **kwargs)
            if target in (SIN, ERF, aten.tanh.default, aten.add.Tensor):
                result = result.bfloat16().float()
            return result + 1 if target is wrong else result

    pairs = zip(Rough(module).run(*inputs()), module(*inputs()), strict=True)
    assume(
        any((got - wanted).abs().max() > 0.3 * wanted.abs().max() + 0.1 for got, wanted in pairs)
    )
    fails = ek.differs_from_eager(lambda candidate, args: Rough(candidate).run)
    result = ek.minify(module, fails, inputs(), progress=False)
    assert wrong in [node.target for node in calls_in(result.reduced)]


def test_the_first_nan_is_found_with_the_finite_input_that_causes_it():
    module = chain(60, {20: aten.neg.default, 21: aten.log.default, 40: aten.log.default})
    result = minify(module, has_nan, (X,))
    assert [node.name for node in calls_in(result.reduced)] == ["log_default"]
    assert result.args[0].isfinite().all()


def test_a_change_of_shape_between_connected_ops_is_bypassed_as_a_whole():
    def forward(x):
        return torch.cat([x.sin(), x]).tanh().view(2, 3).sum(0).erf()

    result = minify(make_fx(forward)(X), feeds("sin", "erf"), (X,))
    assert ops_in(result.reduced) == ["sin", "erf"]


def test_a_bypass_that_would_make_the_graph_raise_is_never_shown():
    def forward(x, index):
        return x[(index * 100).clamp(max=2)]

    args = (X, torch.tensor([1]))
    result = minify(make_fx(forward)(*args), feeds("mul", "index"), args)
    assert ops_in(result.reduced) == ["mul", "clamp", "index"]


def crashing():
    def forward(x, index):
        return (x.sin().cos()[index + 1].tanh() * 2).erf().abs()

    return make_fx(forward)(X, torch.tensor([0])), (X, torch.tensor([7]))


def test_a_graph_that_raises_is_reduced_to_the_op_that_does():
    module, args = crashing()
    result = ek.minify(module, ek.raises_same_error(lambda gm, _: gm), args, progress=False)
    assert ops_in(result.reduced) == ["index"]
    assert result.args[1].tolist() == [8]


def test_an_op_after_the_one_that_raises_is_reached_without_its_value():
    module, args = crashing()
    assert ops_in(minify(module, has("erf"), args, runs=False).reduced) == ["index", "erf"]


def test_dead_code_that_fails_becomes_the_output():
    result = minify(symbolic_trace(lambda x, y: (x.sin(), y)[1]), has("sin"), (X, X))
    assert [node.name for node in result.reduced.graph.nodes] == ["x", "sin", "output"]


def test_an_unused_input_stays_if_the_failure_needs_it():
    def forward(x, unused, spare):
        return x.sin().cos().tanh()

    def fails(candidate, args):
        return "unused" in [node.name for node in candidate.graph.nodes]

    result = minify(symbolic_trace(forward), fails, (X, X, X))
    assert (result.ops, len(result.args)) == (1, 2)


def test_modules_methods_defaults_and_nested_outputs():
    def forward(self, x, scale=2.0):
        hidden = self.norm(self.first(x)).relu()[0] * scale + self.shift
        return {"out": [self.second(hidden.view(hidden.size(0)))]}

    layers = {"first": torch.nn.Linear(3, 3), "second": torch.nn.Linear(3, 2)}
    model = module_of(forward, norm=torch.nn.BatchNorm1d(3), shift=X.clone(), **layers)
    result = minify(symbolic_trace(model), has("second"), (torch.randn(4, 3),))
    assert ops_in(result.reduced) == ["second"]
    assert list(result.reduced.state_dict()) == ["second.weight", "second.bias"]
    assert model.norm.num_batches_tracked == 0


def test_the_module_of_a_program_takes_its_own_nested_arguments():
    program = export(lambda self, d: (d["a"].sin() - d["b"]).cos(), {"a": X, "b": X + 1})
    result = minify(program.module(), has("sub"), ({"b": X + 1, "a": X},))
    assert sorted(arg.tolist() for arg in result.args) == sorted(
        [X.sin().tolist(), (X + 1).tolist()]
    )


def test_inputs_keep_their_strides_and_what_they_share():
    def forward(x, y):
        return x.add_(1).sin() * y.cos().tanh()

    def fails(candidate, args):
        shared = len(args) == 2 and args[0].data_ptr() == args[1].data_ptr()
        return shared and args[0].stride() == (2,)

    base = torch.arange(6.0)
    result = ek.minify(symbolic_trace(forward), fails, (base[::2], base[:3]), progress=False)
    assert result.ops == 2
    assert base.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_failure_in_the_backward_pass_keeps_requires_grad():
    def fails(candidate, args):
        outputs = [out.sum() for out in candidate(*args) if out.requires_grad]
        if outputs:
            sum(outputs).backward()
        return any(arg.grad is not None and arg.grad.isinf().any() for arg in args)

    x = torch.zeros(2, requires_grad=True)
    module = symbolic_trace(lambda x: x.sin().tanh().sqrt().add(1))
    assert ops_in(ek.minify(module, fails, (x,), progress=False).reduced) == ["sqrt"]
    assert x.grad is None


def test_an_op_that_writes_a_value_with_history_can_stand_alone():
    module = symbolic_trace(lambda x: x.sin().relu_().cos())
    result = minify(module, has("relu_"), (X.clone().requires_grad_(),))
    assert ops_in(result.reduced) == ["relu_"]


def test_mode_switches_are_never_split_up():
    def forward(x):
        with torch.autocast("cpu"), torch.no_grad():
            x = (x[None] @ x[:, None]).sin()
        return x.cos()

    graphs = []
    torch.compile(forward, backend=lambda gm, _: graphs.append(gm) or gm)(X)

    def fails(candidate, args):
        results = candidate(*args)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return "matmul" in ops_in(candidate) and results[0].dtype == torch.bfloat16

    assert "sin" not in ops_in(minify(graphs[0], fails, (X,)).reduced)
    assert ops_in(minify(graphs[0], has("sin"), (X,)).reduced) == ["sin"]


def test_a_predicate_that_ruins_what_it_is_given_harms_nothing():
    model = module_of(lambda self, x: (x.mul_(2) + self.w).sin().cos(), w=torch.nn.Buffer(X + 1))
    module, x = symbolic_trace(model), X.clone()
    code, rng = module.code, torch.get_rng_state()

    def ruin(candidate, args):
        verdict = "add" in ops_in(candidate)
        for tensor in (*args, *candidate.buffers()):
            tensor.normal_()
        for node in candidate.graph.nodes:
            node.meta["ruined"], node.target = True, "gone"
        torch.set_grad_enabled(False)
        return verdict

    result = ek.minify(module, ruin, (x,), progress=False)
    assert torch.equal(result.reduced(*result.args)[0], X * 2 + (X + 1))
    assert torch.equal(x, X) and torch.equal(module.w, X + 1)
    assert module.graph.python_code("self").src == code
    assert not any("ruined" in node.meta for node in module.graph.nodes)
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), rng)


def test_an_exception_from_the_predicate_reaches_the_caller(tmp_path):
    def fails(candidate, args):
        return 1 / (len(ops_in(candidate)) > 10)

    with pytest.raises(ZeroDivisionError):
        ek.minify(chain(30, {}), fails, (X,), offload_dir=tmp_path, progress=False)
    assert not list(tmp_path.iterdir())


def test_a_budget_gives_the_best_result_so_far():
    module = chain(64, {3: SIN})
    result = minify(module, has("sin"), (X,), max_calls=3)
    assert (result.calls, result.ops, result.finished) == (3, 16, False)
    assert repr(result) == "<MinifyResult: 16 of 64 ops left after 3 calls (unfinished)>"
    result = minify(module, has("sin"), (X,), max_seconds=1e-9)
    assert (result.calls, result.ops, result.finished) == (1, 64, False)
    assert str(result).endswith("... and 6 more lines")
    needed = minify(module, has("sin"), (X,)).calls
    assert minify(module, has("sin"), (X,), max_calls=needed).finished


def test_ctrl_c_gives_the_best_result_so_far():
    def fails(candidate, args):
        if len(ops_in(candidate)) < 16:
            raise KeyboardInterrupt
        return True

    result = ek.minify(chain(64, {}), fails, (X,), progress=False)
    assert (result.ops, result.finished) == (16, False)
    with pytest.raises(KeyboardInterrupt):  # Nothing is known to fail yet.
        ek.minify(chain(4, {}), fails, (X,), progress=False)


def test_each_smaller_graph_is_reported_and_steps_can_be_limited():
    steps = []
    module = chain(30, {4: SIN, 25: ERF})
    result = minify(module, feeds("sin", "erf"), (X,), max_step=3, on_reduce=steps.append)
    sizes = [30, *(step.ops for step in steps)]
    assert all(0 <= before - after <= 3 for before, after in itertools.pairwise(sizes))
    assert sizes[-1] == result.ops == 2
    assert all(feeds("sin", "erf")(step.reduced, step.args) and not step.finished for step in steps)


def test_values_wait_on_disk_and_are_deleted(tmp_path):
    folder, counts = tmp_path / "new" / "folder", []

    def fails(candidate, args):
        counts.append(len(list(folder.rglob("*.pt"))))
        return has_nan(candidate, args)

    module = chain(20, {10: aten.neg.default, 11: aten.log.default})
    args = (X.clone().requires_grad_(),)
    result = ek.minify(module, fails, args, offload_dir=str(folder), progress=False)
    assert max(counts) == 20
    assert not list(folder.iterdir())
    assert torch.equal(result.args[0], minify(module, has_nan, args).args[0])


def test_the_bar_shows_ops_and_calls(capsys):
    def fails(candidate, args):
        return True

    ek.minify(chain(8, {}), fails, (X,))
    assert "calls" in (shown := capsys.readouterr().err) and "8 ops left" in shown
    ek.minify(chain(8, {}), fails, (X,), progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"fails": has("sin")}, ek.InputError, "the subject does not fail"),
        ({"fails": lambda gm, args: None}, TypeError, "returned None"),
        ({"fails": (X,), "args": has("cos")}, ek.InputError, r"minify\(subject, fails, args\)"),
        ({"subject": torch.nn.ReLU()}, ek.UnsupportedError, "export the model first"),
        ({"args": None}, ek.InputError, "pass args"),
        ({"args": X}, ek.InputError, r"write \(x,\)"),
        ({"args": (X, X)}, ek.InputError, r"do not fit forward\(x\)"),
        ({"max_calls": 0}, ek.InputError, "max_calls must be a positive integer"),
        ({"max_step": 1.5}, ek.InputError, "max_step must be a positive integer"),
        ({"max_seconds": math.nan}, ek.InputError, "max_seconds must be a positive number"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        ek.minify(**{"subject": chain(3, {}), "fails": has("cos"), "args": (X,), **changes})


def test_a_value_that_cannot_be_copied_is_refused():
    with pytest.raises(ek.UnsupportedError, match="cannot copy a generator"):
        ek.minify(chain(2, {}), has("cos"), ((x for x in ()),))


def test_inference_mode():
    with torch.inference_mode():
        module = chain(8, {4: aten.neg_.default, 5: aten.log.default})
        assert ops_in(minify(module, has_nan, (X.abs(),)).reduced) == ["log"]


def test_fake_inputs_are_refused():
    module = make_fx(lambda x: x.sin(), tracing_mode="fake")(X)
    with pytest.raises(ek.InputError, match="needs real values"):
        ek.minify(module, has("sin"), (next(iter(module.graph.nodes)).meta["val"],))


def test_a_graph_on_the_meta_device():
    args = torch.ones(4, device="meta"), torch.zeros(2, dtype=torch.int64, device="meta")
    program = torch.export.export(module_of(lambda self, x, i: (x[i].sin() + 1).relu()), args)
    result = ek.minify(program, lambda graph, _: "relu" in str(graph.graph), progress=False)
    assert result.ops == 1
