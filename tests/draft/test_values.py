"""Findings of the kind `data_dependent`."""

import gc
import re
import runpy
import weakref

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from tests.draft.support import FIRST_LINE, model_of, only_finding, option, with_fixes
from tests.support.programs import assert_same, assert_sound, module_of, reloaded

X = torch.tensor([1.0, 2.0, 3.0, -1.0])


def test_finding_has_place_stack_and_shapes():
    model = model_of("""
        def gate(hidden, unused):
            if hidden.sum() > self.limit:
                return hidden * 2
            return hidden
        for _ in range(3):
            x = gate(x, x)
        return x
    """)
    model.limit = torch.nn.Buffer(torch.tensor(0.0))
    finding = only_finding(model, X, dynamic_shapes={"x": {0: Dim("batch")}})
    assert (finding.kind, finding.count, finding.function) == ("data_dependent", 3, "gate")
    assert (finding.filename, finding.lineno) == (str(model.path), FIRST_LINE + 1)
    assert finding.source == "if hidden.sum() > self.limit:"
    assert [(f.lineno, f.source) for f in finding.stack] == [(FIRST_LINE + 5, "x = gate(x, x)")]
    assert finding.shapes == {"hidden": "f32[batch=4]", "self.limit": "f32[]"}


@pytest.mark.long
@pytest.mark.parametrize(
    "body",
    [
        "return x * 2 if x.sum() > 0 else x + 1",
        "return x * int(x.max())",
        "return x * float(x.sum())",
        "return x * len(x[x > 0])",
        "return x * 2 if x.sum().item() > 0.5 else x + 1",
        "return x * 2 if torch.allclose(x[:3], x[:3].abs()) else x + 1",
        "with torch.no_grad():\n    return x * 2 if x.sum() > 0 else x + 1",
    ],
)
def test_program_matches_eager_and_refuses_other_data(body):
    model = model_of(body)
    program = ek.draft_export(model, (X,)).program
    assert_sound(program)
    module = ek.checked_module(program)
    for x in (X, X[[1, 0, 2, 3]]):
        assert_same(module(x), model(x))
    with pytest.raises(RuntimeError, match=rf"assertion failed.*{model.path.name}:\d"):
        module(-X)


def test_assertions_survive_saving_and_decomposing():
    model = model_of("return x * int(x.max()) if x.sum().item() > 0.5 else x + 1")
    program = ek.draft_export(model, (X,)).program
    for variant in (reloaded(program), program.run_decompositions()):
        for other in (X * 2, X - torch.tensor([0, 0, 0, 9])):
            with pytest.raises(RuntimeError, match="assertion failed"):
                variant.module()(other)


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "check"),
    [
        ("n = (x > 0).sum().item()\nif n > 2:\n    x = x + 1\nreturn x", "n > 2"),
        ("kept = x[x > 0]\nreturn sum(v for v in kept.unbind())", "kept.shape[0] == 3"),
        ("ns = x.long().tolist()\nreturn x + 1 if ns[0] < ns[1] else x", "ns[0] < ns[1]"),
        ("low = (x > 9).any().item()\nreturn x if low else x + 1", "torch.sym_not(low)"),
        ("if x.sum() > 0:\n    x = x + 1\nreturn x", "value"),
        ("if x.sum(): x = x + 1\nelse: x = x - 1\nreturn x", "value"),
        ("if (\n    x.any()\n    and x.min() < 0\n):\n    x = x + 1\nreturn x", "value_2"),
        ("value = 2\nreturn x * value * int(x.long().max())", "value_2 == 3"),
        ("for _ in range(x.long().max()):\n    x = x + 1\nreturn x", "value == 3"),
        ("return x + 1 if x[x > 0].shape[0] > 2 else x", "value.shape[0] > 2"),
        ("return [x, x + 1, x + 2][x.long()[0]]", "value == 1"),
        ("return x if torch.equal(x, x.abs()) else x + 1", "torch.sym_not(value)"),
        ("return x * len(x.long().unique())", "value.shape[0] == 4"),
        (
            "return x + 1 if torch.where(x > 0)[0].numel() > 1 else x",
            "value[0].shape[0] > 1",
        ),
        ("return x + 1 if 2 in x else x", "value"),
        ("return x + 1 if 0 not in x else x", "torch.sym_not(value)"),
        ("stops = [2, 9]\nreturn x + 1 if x.argmax() in stops else x", "value"),
        ("assert x.sum() > 0\nreturn x + 1", "value"),
        ("return x * int(x.long()\n    .max()\n    .item())", "value == 3"),
    ],
)
def test_suggested_check_makes_the_model_export(body, check):
    model = model_of(body)
    fix = option(only_finding(model, X), "If this holds")
    assert f"torch._check({check})" in fix
    assert_same(torch.export.export(with_fixes(model, [fix]), (X,)).module()(X), model(X))


@pytest.mark.parametrize(
    "body",
    [
        "if x.sum() > 0:\n    x += 1\nreturn x",
        "if not x.sum() > 0:\n    return x\ny = x.sin()\nreturn y + 1",
        "y = x * 1\nif x.sum() > 0 and not x.min() > 0:\n    t = x + 1\n    y = t * t\n"
        "    z = y - 1\nelse:\n    z = x\nreturn y, z",
        "return x.float() if x.sum().item() > 0 else x.cos()",
    ],
)
def test_suggested_cond_keeps_both_branches(body):
    model = model_of(body)
    fixed = with_fixes(model, [option(only_finding(model, X), "both branches")])
    module = torch.export.export(fixed, (X,)).module()
    for x in (X, -X):
        assert_same(module(x.clone()), model(x.clone()))


def test_suggested_check_keeps_a_test_for_none_before_the_tensor():
    model = model_of("if mask is not None and mask.any():\n    x = x + 1\nreturn x * 2", "x, mask")
    finding = only_finding(model, X, X > 9)
    fixed = with_fixes(model, [option(finding, "If this holds")])
    for mask in (X > 9, None):
        assert_same(torch.export.export(fixed, (X, mask)).module()(X, mask), model(X, mask))
    module = torch.export.export(with_fixes(model, [option(finding, "both")]), (X, X > 9)).module()
    assert_same(module(X, X > 0), model(X, X > 0))


@pytest.mark.parametrize("branch", ["scale = x.max(); x = x + 1", "x = x.clamp_(0)"])
def test_no_cond_is_written_for_a_branch_that_it_would_change(branch):
    model = model_of(f"scale = 1.0\nif x.sum() > 0:\n    {branch}\nreturn x * scale")
    assert "both branches, move each" in only_finding(model, X).fix


def test_no_check_is_suggested_for_a_test_that_goes_both_ways():
    finding = only_finding(model_of("while x.sum() < 8:\n    x = x * 2\nreturn x"), X)
    assert finding.count == 2
    assert "torch._check" not in finding.fix
    assert "torch.while_loop" in finding.fix


def test_values_survive_cond_and_its_other_branch_never_runs():
    model = model_of("""
        far = x.long() + 100
        y = torch.cond(x.sum() > 0, lambda: x + 1, lambda: x[far])
        return y * 2 if y.sum() > 8 else y
    """)
    result = ek.draft_export(model, (X,))
    assert [finding.lineno for finding in result.findings] == [FIRST_LINE + 2]
    assert_same(result.program.module()(X), model(X))


def test_values_follow_writes_through_views_once():
    model = model_of("x[0].add_(10)\nx.mul_(2)\nreturn x * int(x.sum())")
    program = ek.draft_export(model, (X,), dynamic_shapes=({0: Dim.DYNAMIC},)).program
    assert_same(program.module()(X.clone()), model(X.clone()))


@pytest.mark.parametrize(
    "body",
    [
        "n = x.long().max().item()\nassert n > 0\nreturn x + n",
        "return x[x > 0].sum() + x.long().max().item()",
        "return x.expand(2, 4)[x[2:] > -9].view(2, -1, 4)[:, -1]",
        "n = x.long().max().item()\ntorch._check(n > 1)\nreturn x if n > 0 else -x",
    ],
)
def test_what_plain_export_takes_is_no_finding(body):
    model = model_of(body)
    result = ek.draft_export(model, (X,))
    assert result.ok
    assert str(result.program.graph) == str(torch.export.export(model, (X,)).graph)


def test_model_without_source_still_gets_a_line_and_names():
    namespace = {}
    exec("def f(self, x):\n    n = x.argmax().item()\n    return x if n > 1 else -x", namespace)
    finding = only_finding(module_of(namespace["f"]), X)
    assert (finding.lineno, finding.source, finding.shapes["n"]) == (3, "", "2")
    assert "torch._check(n > 1)" in finding.fix


def test_no_check_quotes_an_expression_that_cannot_run_alone():
    finding = only_finding(model_of("if (high := x.sum() > 0):\n    x = x + 1\nreturn x"), X)
    assert "in a variable, `value`" in finding.fix
    assert "value =" not in finding.fix


@pytest.mark.parametrize("test", ["0 < x.sum() < 9", "0 < x.sum() < 2", "7 < x.sum() < 9"])
def test_chained_comparison_is_quoted_whole_and_checked_once(test):
    model = model_of(f"if {test}:\n    x = x + 1\nreturn x * 2")
    finding = only_finding(model, X)
    fix = option(finding, "If this holds")
    assert test in finding.message and fix.count("torch._check(") == 1
    assert_same(torch.export.export(with_fixes(model, [fix]), (X,)).module()(X), model(X))


def test_two_values_without_names_get_two_variables():
    body = "return x + 1 if (a := x.sum() > 0) and (b := x.min() < 0) else x"
    fix = option(only_finding(model_of(body), X), "If this holds")
    assert fix.splitlines()[-2:] == ["torch._check(value)", "torch._check(value_2)"]


@pytest.mark.parametrize("words", ["If this holds", "value vary"])
def test_fix_keeps_the_other_statements_on_its_line(words):
    model = model_of("y = x + 1; x += y * int(y.long().max()); y = y * 2\nreturn x + y")
    fixed = with_fixes(model, [option(only_finding(model, X), words)])
    assert_same(torch.export.export(fixed, (X.clone(),)).module()(X.clone()), model(X.clone()))


def test_fixes_of_one_function_compose():
    model = model_of("""
        if x.mean() > 9:
            x = x + 100
        elif x.mean() > 0:
            x = x - 100
        n = int(x.argmax())
        x = x * 2 if x.min() < 0 else x * 3
        return x[: n + 1]
    """)
    findings = ek.draft_export(model, (X,)).findings
    first = [finding.fix.split("\n\n")[0] for finding in findings]
    assert first.pop(1) == f"# The fix for line {FIRST_LINE} rewrites this line too."
    module = torch.export.export(with_fixes(model, first), (X,)).module()
    for x in (X, -X, X * 99):
        assert_same(module(x), model(x))
    names = re.findall(r"^(\w+) = .*item", "\n".join(f.fix for f in findings), re.MULTILINE)
    assert len(set(names)) == len(names) == 4


@pytest.mark.parametrize(
    ("length", "general"),
    [("int(x.argmax())", "x.argmax().item()"), ("len(x[x > 0])", "x[x > 0].shape[0]")],
)
def test_a_length_in_a_variable_is_not_fixed(length, general):
    finding = only_finding(model_of(f"n = {length}\nreturn x[:n].sum()"), X)
    assert finding.fix == f"# To let the value vary, replace line {FIRST_LINE} with:\nn = {general}"


def test_problem_inside_a_branch_is_reported_at_its_line():
    model = model_of("""
        def if_true(x):
            if x.max() > 2:
                x = x.sin()
            return x + 1
        return torch.cond(x.sum() > 0, if_true, torch.cos, (x,))
    """)
    finding = only_finding(model, X)
    assert (finding.kind, finding.lineno) == ("data_dependent", FIRST_LINE + 1)
    assert (finding.function, finding.stack[-1].lineno) == ("if_true", FIRST_LINE + 4)
    assert "torch.cond(x.max() > 2" in finding.fix


def test_fix_stays_the_same_once_python_has_specialized_the_function():
    model = model_of("return x * len(x[x > 0])")
    first = only_finding(model, X)
    for _ in range(100):
        model(X)
    assert "value = x[x > 0]" in first.fix
    assert only_finding(model, X) == first


def test_fix_quotes_a_file_that_was_edited_and_loaded_again():
    model = model_of("return x + 1 if x.sum() > 0 else x")
    assert "value = (x.sum() > 0).item()" in only_finding(model, X).fix
    model.path.write_text(model.path.read_text().replace("x.sum()", "x.amax()"))
    finding = only_finding(runpy.run_path(str(model.path))["Model"](), X)
    assert "x.amax()" in finding.source
    assert "value = (x.amax() > 0).item()" in finding.fix


def test_reading_the_source_keeps_no_model_alive():
    model = model_of("return x + 1 if x.sum() > 0 else x")
    finding, reference = only_finding(model, X), weakref.ref(model)
    del model
    gc.collect()
    assert finding.kind == "data_dependent"
    assert reference() is None


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize(
    "make_buffer",
    [lambda: torch.tensor([1j]).conj().imag, lambda: -torch.eye(2).to_sparse_csr()],
    ids=["negated view", "csr"],
)
def test_values_of_a_buffer_that_is_not_plain_memory(make_buffer):
    model = model_of("return x + 1 if self.w.to_dense().sum() > 0 else x - 1")
    model.w = torch.nn.Buffer(make_buffer())
    result = ek.draft_export(model, (X,))
    assert [finding.kind for finding in result.findings] == ["data_dependent"]
    assert_same(result.program.module()(X), model(X))
