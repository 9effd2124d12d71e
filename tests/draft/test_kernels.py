"""Findings of the kinds `missing_fake_kernel` and `mismatched_fake_kernel`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from exportkit._draft.kernels.formulas import formula
from tests.draft.support import FIRST_LINE, model_of, new_op, only_finding, pasted
from tests.support.programs import assert_same, assert_sound, module_of

UNARY = "(Tensor x) -> Tensor"
DYNAMIC = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)


def assert_fix_works(model, finding):
    """With the kernel pasted, a program is right on other sizes, and nothing is left to find."""
    pasted(finding.fix)
    program = torch.export.export(model, (torch.randn(4, 8),), dynamic_shapes=DYNAMIC)
    other = torch.randn(7, 5)
    assert_same(program.module()(other), model(other))
    assert ek.draft_export(model, (other,)).ok


@pytest.mark.long
@pytest.mark.parametrize(
    ("schema", "kernel", "arguments", "expected"),
    [
        (UNARY, lambda x: x.sin(), "x", "return torch.empty_like(x)"),
        (UNARY, lambda x: x > 0, "x", "torch.empty_like(x, dtype=torch.bool)"),
        (UNARY, lambda x: torch.cat([x, x]), "x", "(2 * x.shape[0], x.shape[1])"),
        (UNARY, lambda x: x[::2, 1:].clone(), "x", "((x.shape[0] + 1) // 2, x.shape[1] - 1)"),
        (UNARY, lambda x: x.new_ones(4), "x", "x.new_empty((4,))"),
        (UNARY, lambda x: x[x > 0], "x", "ctx.new_dynamic_size()"),
        (UNARY, lambda x: x.t().clone(), "x", "torch.empty_permuted("),
        ("(Tensor a, Tensor b) -> Tensor", torch.mm, "x, x.T", "(a.shape[0], b.shape[1])"),
        ("(Tensor x, int dim) -> Tensor", lambda x, dim: x.sum(dim), "x, 1", "dim == 1"),
        ("(Tensor[] xs) -> Tensor", torch.cat, "[x, x[1:]]", "xs[0].shape[0] + xs[1].shape[0]"),
        ("(Tensor x) -> (Tensor, SymInt)", lambda x: (x + 1, len(x)), "x", ", x.shape[0])"),
        (
            "(Tensor x, Tensor? bias=None, *, int from=3) -> Tensor[]",
            lambda x, bias=None, **k: [x + 1, x.new_ones(k.get("from", 3))],
            "x",
            "def _(x, bias=None, *, from_=3):",
        ),
    ],
)
def test_missing_kernel_is_inferred(schema, kernel, arguments, expected):
    model = model_of(f"return {new_op(schema, kernel)}({arguments})")
    x = torch.rand(4, 8)
    result = ek.draft_export(model, (x,), dynamic_shapes=DYNAMIC)
    (finding,) = result.findings
    assert (finding.kind, finding.lineno) == ("missing_fake_kernel", FIRST_LINE)
    assert expected in finding.fix
    for example in (x, torch.randn(7, 5)):
        assert_same(result.program.module()(example), model(example))
    assert_fix_works(model, finding)


@pytest.mark.parametrize(
    ("fake", "words"),
    [
        (lambda x: x.new_empty(x.shape[0], 3), "shape of the result is [4, 3] in the fake kernel"),
        (lambda x: x.new_empty(x.shape[0]), "but [4, 8] in the real one"),
        (lambda x: x.long(), "dtype of the result is torch.int64"),
        (lambda x: x, "an alias of x in the fake kernel, but new"),
        (lambda x: (x + 1, x + 1), "number of results is 2"),
        (lambda x: torch.from_numpy(x.numpy()), "raises RuntimeError"),
        (lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()), "shape of the result"),
    ],
)
def test_mismatched_kernel_is_corrected(fake, words):
    model = model_of(f"return {new_op(UNARY, lambda x: x.sin(), fake)}(x) + x")
    x = torch.randn(4, 8)
    result = ek.draft_export(model, (x,), dynamic_shapes=DYNAMIC)
    (finding,) = result.findings
    assert finding.kind == "mismatched_fake_kernel"
    assert words in finding.message
    assert_same(result.program.module()(x), model(x))
    assert_fix_works(model, finding)


def test_real_kernel_returns_a_view():
    op = new_op("(Tensor(a) x) -> Tensor(a)", lambda x: x.t(), lambda x: x.t().clone())
    model = model_of(f"return {op}(x) + 1")
    finding = only_finding(model, torch.randn(4, 8))
    assert "new in the fake kernel, but an alias of x" in finding.message
    assert_fix_works(model, finding)


def test_decorated_op_is_one_finding_for_all_its_calls():
    @torch.library.custom_op("draft_test::row_sums", mutates_args=())
    def row_sums(x: torch.Tensor) -> torch.Tensor:
        return x.sum(-1)

    model = model_of("""
        y = torch.ops.draft_test.row_sums(x)
        assert y.shape[0] == x.shape[0]
        return y + torch.ops.draft_test.row_sums(y)
    """)
    result = ek.draft_export(model, (torch.randn(4, 8),), dynamic_shapes=DYNAMIC)
    (finding,) = result.findings
    assert (finding.lineno, finding.count) == (FIRST_LINE, 2)
    assert f"also called at line {FIRST_LINE + 2}" in finding.message
    with pytest.raises(RuntimeError, match="no fake impl"):  # The draft registered none.
        torch.export.export(model, (torch.randn(4, 8),))
    assert_fix_works(model, finding)
    assert_sound(result.program)


def test_program_refuses_a_size_that_was_inferred_wrongly():
    op = new_op(UNARY, lambda x: x[x.abs() < 1000])
    model = model_of(f"y = {op}(x)\nreturn y.sum() / y.shape[0]")
    module = ek.draft_export(model, (torch.ones(4),)).program.module()
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(torch.tensor([1.0, 2.0, 3.0, 1e6]))


def test_number_of_results_that_follows_the_data_gives_no_program():
    op = new_op("(Tensor x) -> Tensor[]", lambda x: [v.clone() for v in x[x > 0]])
    result = ek.draft_export(model_of(f"return {op}(x)"), (torch.ones(2),))
    assert [finding.kind for finding in result.findings] == ["missing_fake_kernel", "untraceable"]


def test_missing_kernel_inside_cond_stops_the_trace():
    op = eval(new_op(UNARY, lambda x: x.sin()))
    model = module_of(lambda self, x: torch.cond(x.sum() > 0, lambda: op(x), lambda: x + 1))
    finding = only_finding(model, torch.ones(2))
    assert (finding.kind, finding.stack[-1].function) == ("missing_fake_kernel", "<lambda>")
    assert "does not support running with fake tensors" in finding.message
    assert "needs a fake kernel" in finding.fix


def test_no_kernel_is_suggested_that_would_fix_a_float():
    op = new_op("(Tensor x) -> float", lambda x: float(x.sum()))
    result = ek.draft_export(model_of(f"return x * {op}(x)"), (torch.ones(2),))
    assert result.program is None
    assert "register_fake" not in result.findings[0].fix
    assert "return a tensor" in result.findings[0].fix


def test_op_with_a_right_kernel_sees_only_the_example():
    calls = []
    op = new_op(UNARY, lambda x: calls.append(x.tolist()) or x + 1, torch.empty_like)
    assert ek.draft_export(model_of(f"return {op}(x)"), (torch.ones(2),)).ok
    assert calls == [[1, 1]] * 3  # In the trace, the model and the program.


@given(
    st.sampled_from(["a", "{k} * a + {c}", "b - {c}", "a // {k}", "a * b", "a + b", "{k}"]),
    st.tuples(st.integers(2, 5), st.integers(0, 3)),
    st.tuples(st.integers(6, 60), st.integers(6, 60)),
)
def test_formula_fits_every_call(truth, constants, example):
    truth = truth.format(k=constants[0], c=constants[1])
    a, b = example
    calls = [{"a": m, "b": n} for m, n in [(a, b), (a + 1, b), (2 * a, b), (a, b + 1), (a, 2 * b)]]
    target = [eval(truth, {}, call) for call in calls]
    found = formula(target, {name: [call[name] for call in calls] for name in "ab"}, probed=True)
    assert [eval(found, {}, call) for call in calls] == target


def test_one_unprobed_call_is_no_evidence_for_a_formula():
    assert formula([8], {"a": [4]}, probed=False) is None
    assert formula([4], {"a": [4]}, probed=False) == "a"
