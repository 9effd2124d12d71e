"""What `replace_pattern` matches, what it leaves, and what it refuses."""

import logging

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import exportkit as ek
from tests.passes.freezing import ops
from tests.passes.patterns import assert_found, linear_gelu, rms_norm
from tests.program.snapshots import snapshot
from tests.support.programs import assert_same, assert_sound, module_of

X = torch.linspace(-1, 1, 12).view(4, 3)


@torch.library.custom_op("patterns_test::fused", mutates_args=())
def fused(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return linear_gelu(x, w, b)


fused.register_fake(lambda x, w, b: x.new_empty(*x.shape[:-1], w.shape[0]))


def exported(forward, dynamic=False):
    model = module_of(lambda self, x: forward(x))
    shapes = [{0: Dim("rows")}] if dynamic else None
    return torch.export.export(model, (X.clone(),), dynamic_shapes=shapes)


def matches(forward, pattern):
    found = []
    ek.replace_pattern(exported(forward), pattern, pattern, where=found.append)
    return [[node.name for node in nodes] for nodes in found]


def sin_cos(x):
    return x.sin().cos()


@pytest.fixture(scope="module")
def layers():
    model = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3), nn.GELU())
    return model, ek.export(model, (X,), dynamic_shapes=[{0: Dim("rows")}])


@pytest.fixture(scope="module")
def waves():
    return exported(sin_cos, dynamic=True)


@pytest.mark.parametrize(
    ("name", "decompose"), [("no bias", True), ("inner result", False), ("factory", False)]
)
def test_a_pattern_is_found_in_its_own_graph(name, decompose):
    """`patterns_on_models.py` has the other cases."""
    assert_found(name, decompose)


def test_a_custom_op_takes_the_place_and_the_modules_of_the_pattern(layers):
    model, program = layers
    result = ek.replace_pattern(program, linear_gelu, fused)
    assert ops(result) == {"fused": 2}
    assert_sound(result, like=program)
    assert_same(result.module()(X[:3]), model(X[:3]))
    assert list(ek.split_program(result, at=["2"])[1].state_dict) == ["2.weight", "2.bias"]
    assert ek.compare(program, result).ok


def test_where_sees_the_nodes_and_compare_the_results(layers):
    _, program = layers
    result = ek.replace_pattern(
        program,
        linear_gelu,
        lambda x, w, b: linear_gelu(x * 2, w, b * 2) / 2,
        where=lambda nodes: [node.name for node in nodes] == ["linear_1", "gelu_1"],
    )
    assert ops(result)["div"] == 1
    assert ek.compare(program, result).culprit.name == "gelu_1"
    assert [len(ek.split_program(result, at=[name])) for name in "23"] == [2, 2]


def test_constants_must_match_with_their_defaults():
    def forward(x):
        return functional.gelu(x, approximate="tanh"), functional.gelu(x), x * 2, x * 3, x * -0.0

    assert matches(forward, lambda x: functional.gelu(x, approximate="none")) == [["gelu_1"]]
    assert matches(forward, lambda x: x * 2.0) == [["mul"]]
    assert matches(forward, lambda x: x * 0) == []


def test_a_float_is_no_int_for_a_tensor_of_integers():
    def forward(x):
        return x.long() == 16777217, x.long() == 16777217.0, x > 2

    assert matches(forward, lambda x: x == 16777217.0) == [["eq_1"]]
    assert matches(forward, lambda x: x == 16777217) == [["eq"]]
    assert matches(forward, lambda x: x > 2.0) == [["gt"]]


def test_a_parameter_stands_for_one_value():
    def forward(x):
        return (x + 2) * 2, (x + 2) * 3, x.sin() * x, x.sin() * x.cos()

    assert matches(forward, lambda x, k: (x + k) * k) == [["add", "mul"]]
    assert matches(forward, lambda x: x.sin() * x) == [["sin", "mul_2"]]


def test_a_size_that_is_equal_only_in_the_example_is_no_match():
    program = exported(lambda x: x.sin() / x.shape[0] + x.sin() / 4, dynamic=True)
    result = ek.replace_pattern(program, lambda x: x.sin() / x.shape[0], lambda x: x * 2)
    assert_same(result.module()(X[:3]), X[:3] * 2 + X[:3].sin() / 4)


def test_a_cast_that_does_nothing_is_seen_through():
    """Export makes the residual connection use the cast, which is then needed outside."""
    assert len(matches(lambda x: rms_norm(x, x[0], 0.1) + x, rms_norm)) == 1


def test_matches_that_overlap_or_follow_one_another():
    result = ek.replace_pattern(
        exported(lambda x: x.sin().sin().sin().sin().sin()), lambda x: x.sin().sin(), torch.neg
    )
    assert_same(result.module()(X), X.sin())


def write_between(x):
    inner = x.sin()
    x[0].add_(1)
    return inner.cos()


def draw_between(x):
    first = torch.rand_like(x)
    other = torch.randn_like(x)
    return first.cos(), other


def write_to_view(x):
    y = x.sin()
    y.t().t().add_(1)
    return y


@pytest.mark.parametrize(
    ("forward", "pattern", "reason"),
    [
        (lambda x: ((y := x.sin()).cos(), y), sin_cos, "'sin' is needed outside it"),
        (write_between, sin_cos, "its input 'x' may be written while it runs"),
        (lambda x: x.relu_().sin(), lambda x: x.relu_().sin(), "its input 'x' may be written"),
        (draw_between, lambda x: torch.rand_like(x).cos(), "would change their order"),
        (write_to_view, lambda x: x.t().t(), "relies on 't_1' being a view of 'sin'"),
    ],
)
def test_a_match_that_must_stay(forward, pattern, reason, caplog):
    caplog.set_level(logging.DEBUG, "exportkit.replace_pattern")
    assert matches(forward, pattern) == []
    assert reason in caplog.text


def test_a_view_that_leaves_a_block_stays_only_if_it_is_written():
    def view(x):
        y = x.sin()
        with torch.no_grad():
            return y, y.t().t()

    def write(x):
        y, turned = view(x)
        turned.add_(1)
        return y

    assert matches(view, lambda x: x.t().t()) == [["t", "t_1"]]
    assert matches(write, lambda x: x.t().t()) == []


def test_a_replacement_may_compare_sizes_if_the_outcome_is_always_the_same(waves):
    def checked(x):
        assert x.shape == x.neg().shape
        assert x.shape[0] * 2 != 1
        return functional.instance_norm(x.t()[None])[0].t()

    assert_same(ek.replace_pattern(waves, sin_cos, checked).module()(X[:3]), checked(X[:3]))


def test_a_replacement_need_not_work_at_sizes_that_the_program_refuses():
    def narrow(x):
        return x[:8].view(x.shape[0], -1) + x[2] if x.shape[0] else x

    model = module_of(lambda self, x: sin_cos(x))
    program = torch.export.export(model, (X,), dynamic_shapes=[{0: Dim("rows", min=3, max=8)}])
    assert_same(ek.replace_pattern(program, sin_cos, narrow).module()(X[:3]), narrow(X[:3]))


def test_a_replacement_keeps_a_contiguous_that_the_example_does_not_need(waves):
    result = ek.replace_pattern(waves, sin_cos, lambda x: x.contiguous().view(-1).neg().view_as(x))
    assert_same(result.module()(X.t().contiguous().t()), -X)


def test_a_result_keeps_its_strides_and_its_own_memory():
    def forward(x):
        return (x.t() * 1).t().view(-1), (x * 1).add_(1), x * 1

    result = ek.replace_pattern(exported(forward), lambda x: x * 1, lambda x: x.contiguous())
    x = X.clone()
    results = result.module()(x)
    assert "mul" not in ops(result)
    assert_same((results, x), (forward(X), X))
    assert results[2].data_ptr() != x.data_ptr()


def test_a_replacement_may_use_sizes_and_tensors_of_its_own(waves):
    table = torch.tensor([1.0, 2.0, 3.0])
    result = ek.replace_pattern(waves, sin_cos, lambda x: x * table / x.shape[0])
    assert_same(result.module()(X[:2]), X[:2] * table / 2)
    assert list(result.constants) == ["replacement_tensor"]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: x.double(), r"at 'cos', the replacement returns f64\[s\d+, 3\], but .* f32"),
        (lambda x: x[1:], r"returns f32\[s\d+ - 1, 3\]"),
        (lambda x: x.new_ones(4, 3), r"returns f32\[4, 3\]"),
        (lambda x: (x, x), "returns 2 values, but the pattern returns 1"),
        (lambda x: None, "returns None"),
        (lambda x, y: x, r"fails on \(f32\[s\d+, 3\]\): TypeError"),
        (lambda x: x.relu_(), "may write to a tensor that it did not make"),
        (lambda x: x / len(x), "turns one into a Python number"),
        (lambda x: x if x.shape[0] > 3 else -x, "branches on a dynamic size"),
        (lambda x: x if x.shape[0] == 8 else -x, "branches on a dynamic size"),
        (lambda x: x if x.shape[0] % 2 else -x, "branches on a dynamic size"),
        (lambda x: x if x.shape[0] == 1 else -x, "branches on a dynamic size"),
        (lambda x: x if x.shape[0] > 1 else -x, "branches on a dynamic size"),
        (lambda x: x if x.shape[0] == 0 else -x, "branches on a dynamic size"),
        (lambda x: -x if x.numel() else x, "branches on a dynamic size"),
        (lambda x: -x[:8], r"returns f32\[8, 3\] for \(f32\[1000003, 3\]\), but the pattern"),
        (lambda x: -x.squeeze(), r"returns f32\[3\] for \(f32\[1, 3\]\)"),
        (lambda x: x + x[3], r"fails on \(f32\[0, 3\]\), and the pattern does not"),
        (lambda x: x + torch.ones(8, 3)[: x.shape[0]], r"fails on \(f32\[1000003, 3\]\)"),
        (torch.no_grad()(sin_cos), "has a no_grad, autocast or vmap block"),
        (torch.autocast("cpu", enabled=False)(sin_cos), "has a no_grad, autocast or vmap block"),
        (torch.vmap(sin_cos), "has a no_grad, autocast or vmap block"),
    ],
)
def test_a_replacement_that_does_not_fit(waves, replacement, message):
    before = snapshot(waves)
    with pytest.raises(ek.GraphError, match=message):
        ek.replace_pattern(waves, sin_cos, replacement)
    assert snapshot(waves) == before


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (torch.sin, "must name its parameters"),
        (lambda x: x, "must return a tensor that it computes"),
        (lambda x, y: x.sin() * y.shape[0], "passes its parameter 'y' to no op"),
        (lambda x: x.sin() if x.dim() else x, "cannot be traced"),
        (lambda x: x * torch.ones(3), "a tensor that does not come from its parameters"),
        (lambda x: [y := x.sin(), y.relu_()][0], "does not use the result of relu_"),
        (lambda x: {"y": x.sin()}, "must return a tensor that it computes"),
        (torch.autocast("cpu")(sin_cos), "has an autocast block"),
        (lambda x: x.sort(), "returns all the results of sort as one"),
    ],
)
def test_a_function_that_is_no_pattern(waves, pattern, message):
    with pytest.raises(ValueError, match=message):
        ek.replace_pattern(waves, pattern, torch.neg)


def test_the_log_says_how_to_match_a_model_s_in_place_addition(caplog):
    program = ek.export(module_of(lambda self, x: (x * 2).add_(x).relu()), (torch.ones(2),))
    with caplog.at_level("DEBUG", "exportkit.replace_pattern"):
        ek.replace_pattern(program, lambda a, b: (a + b).relu(), torch.maximum)
    assert "no match; its in-place ops (add_) become plain" in caplog.text
