"""`DraftResult.patch`. The larger models are in `real_models.py`."""

import copy
import linecache
import re
import sys
from textwrap import indent

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._draft.patch.files import SourceFile
from exportkit._draft.rewrite.editor import NoRewriteError
from tests.draft.functions import UNUSED_BRANCH, bodies, calls
from tests.draft.support import FIRST_LINE, apply, imported, load, model_of, new_op, patched
from tests.support.programs import assert_same
from tests.support.properties import examples

X = torch.tensor([1.0, 2.0, 3.0, -1.0])
SHIFT = "if x.sum() > 0:\n    x = x + 1\nreturn x"


@examples(2)
@given(bodies(2), st.integers(0, 99))
def test_patched_function_exports_and_equals_the_original(body, seed):
    model, (example, *others) = model_of(body, "x, y"), calls(seed)
    example = tuple(torch.cat([each, each + 1]) for each in example)
    fixed, result = patched(model, *example, dynamic_shapes=("n", "n"))
    assume(not any(UNUSED_BRANCH in finding.message for finding in result.left_out))
    if result.left_out and re.search(r"\bif .*\b(for|while) ", body, re.S):
        # A loop can carry what a branch picks from two inputs only once their sizes agree.
        stated = model_of(f"torch._check(x.shape[0] == y.shape[0])\n{body}", "x, y")
        fixed, result = patched(stated, *example, dynamic_shapes=("n", "n"))
    assert not result.ok and result.left_out == ()
    module = ek.export(fixed, example, dynamic_shapes=("n", "n")).module()
    for call in others:
        assert_same(module(*call), model(*call))


@pytest.mark.long
@pytest.mark.parametrize("first", ["pass", "torch._check(x.shape[0] == y.shape[0])"])
def test_a_loop_carries_the_result_of_a_branch_once_the_sizes_are_known_to_agree(first):
    body = f"""
        {first}
        x = x if x.sum() > 0 else y - 1
        while y.sum() > 9:
            y = x - x.abs()
        return y
    """
    _, result = patched(model_of(body, "x, y"), X, X + 5, dynamic_shapes=("n", "n"))
    assert [each.source for each in result.left_out] == ["while y.sum() > 9:"] * (first == "pass")


def loop(counter, body="pass"):
    return f"for {counter} in range(n):\n    y = y * 0.5 + x[{counter}]\n{indent(body, '    ')}\n"


def skipped(body, head="if"):
    return f"{head} y.sum() < 0:\n{indent(body, '    ')}\n"


@pytest.mark.long
@pytest.mark.parametrize(
    "body",
    [
        "if x.sum() > 0:\n    return y\n" + loop("i"),
        skipped(loop("i") + loop("j")),
        skipped(loop("i") + "y = y.abs()", "while"),
        skipped("if n > 3:\n    y = y + 1"),
        f"def f(y):\n{indent(loop('i'), '    ')}    return y\n" + skipped("y = f(y)"),
        loop("i", loop("j")),
        loop("i", "if n > 3:\n    y = y + 1"),
    ],
    ids=["after_return", "two_loops", "in_while", "branch", "helper", "nested_loops", "in_loop"],
)
def test_a_line_that_narrows_a_dim_is_patched_where_the_example_does_not_show_it(body):
    model = model_of(f"n = x.shape[0]\nx, y = x * 1, y * 1\n{body}return y", "x, y")
    shapes = ({0: torch.export.Dim("n")},) * 2
    fixed, result = patched(model, X, X + 5, dynamic_shapes=shapes)
    assert result.left_out == ()
    module = ek.export(fixed, (X, X + 5), dynamic_shapes=shapes).module()
    for call in calls(0):
        assert_same(module(*call), model(*call))


@pytest.mark.long
def test_a_static_loop_beside_a_hidden_one_stays_as_it_is():
    static = "w = torch.ones(3)\nfor k in range(w.shape[0]):\n    y = y + w[k]\n"
    model = model_of(f"n = x.shape[0]\n{loop('i', static + loop('j'))}return y", "x, y")
    fixed, result = patched(model, X, X + 5, dynamic_shapes=("n", "n"))
    assert result.left_out == () and "for k in range" in fixed.path.read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    "inner",
    [f"if n > 100:\n{indent(loop('i'), '    ')}", "if n > 6:\n    y = y + x.view(2, -1).sum()"],
    ids=["unreached_loop", "view"],
)
def test_a_branch_is_patched_though_a_line_in_it_still_narrows_a_dim(inner):
    model = model_of(f"n = x.shape[0]\n{skipped(inner)}return y", "x, y")
    _, result = patched(model, X, X + 5, dynamic_shapes=({0: torch.export.Dim("n")},) * 2)
    assert [(each.kind, each.source) for each in result.left_out] == [
        ("guard_added", "if y.sum() < 0:")
    ]


@pytest.mark.long
def test_a_skipped_loop_stays_as_it_is_if_its_branch_is_left_out():
    body = skipped(loop("i") + "y = y + x.view(2, 2).sum()")
    model = model_of(f"n = x.shape[0]\n{body}return y", "x, y")
    result = ek.draft_export(model, (X, X + 5), dynamic_shapes=("n", "n"))
    assert result.patch(model.path.parent) == ""
    assert [each.source for each in result.left_out] == ["if y.sum() < 0:"]


@pytest.mark.long
def test_the_notes_name_an_unreached_line_whose_text_did_not_change():
    model = model_of("if x.sum() == 12345:\n    x = x.sin()\nreturn x")
    diff = ek.draft_export(model, (X,)).patch(model.path.parent)
    assert f"no call reached line {FIRST_LINE + 1}." in diff


@pytest.mark.long
def test_patch_reaches_problems_that_the_draft_could_not_see():
    op = new_op("(Tensor x) -> Tensor", lambda x: x.sin())
    model = model_of(f"""
        if x.sum() > 0:
            return x[: int(x.argmax())].sum()
        if x.min() < -2:
            x = x * 2
        return {op}(x).sum()
    """)
    code, variables, tracer = (
        model.forward.__code__,
        dict(model.forward.__globals__),
        sys.gettrace(),
    )
    before, state = model.path.read_bytes(), torch.get_rng_state()
    result = ek.draft_export(model, (X,), dynamic_shapes=("n",))
    diff = result.patch(model.path.parent)
    assert (len(result.findings), result.left_out) == (2, ())
    assert (model.forward.__code__, model.path.read_bytes()) == (code, before)
    assert (sys.gettrace(), torch.get_rng_state().tolist()) == (tracer, state.tolist())
    assert [name for name in model.forward.__globals__ if name[0] != "_"] == ["torch", "Model"]
    assert model.forward.__globals__["__name__"] == variables["__name__"]
    assert not [name for name in linecache.cache if name.endswith("(patched)")]
    assert ek.draft_export(model, (-X,)).findings[-1].kind == "missing_fake_kernel"
    apply(diff, model.path.parent)
    module = ek.export(imported(model.path).Model(), (X,), dynamic_shapes=("n",)).module()
    for x in (X, -X, -torch.ones(7)):
        assert_same(module(x), model(x))


CALLER = """\
import torch

def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.draft_test.NAME(x)

"""
DEFINE = """\
    torch.library.define("draft_test::NAME", "(Tensor x) -> Tensor")
    torch.library.impl("draft_test::NAME", "cpu", sine)
"""


@pytest.mark.parametrize(
    ("name", "definition", "is_patched"),
    [
        (
            "wrapped",
            'op = torch.library.custom_op("draft_test::NAME", sine, mutates_args=())',
            True,
        ),
        ("in_block", f"if True:\n{DEFINE}", True),
        ("in_function", f"def register():\n{DEFINE}register()", False),
    ],
)
def test_kernel_goes_where_its_op_exists(name, definition, is_patched):
    model = load(f"{CALLER}{definition}\n".replace("NAME", name))
    result = ek.draft_export(model, (X,))
    diff = result.patch(model.path.parent)
    assert bool(diff) == (result.left_out == ()) == is_patched
    if is_patched:
        apply(diff, model.path.parent)
        # With another name, the op does not exist until this import defines it.
        fixed = load(model.path.read_text().replace(name, f"{name}_again"))
        assert_same(torch.export.export(fixed, (X,)).module()(X), X.sin())


PLAIN = '''\
"""A model."""
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        note = """é
  kept"""
        # Shift it.
        if x.sum() > 0: x = x + 1  # by one
        y = x; x = y * len(note)
        return x
'''
SHIFTED = PLAIN.replace("import nn\n", "import nn\nimport torch\n").replace(
    "if x.sum() > 0: x = x + 1  # by one",
    "# by one\n        x = torch.where(x.sum() > 0, x + 1, x)",
)


@pytest.mark.parametrize(
    ("saved", "command"),
    [
        (lambda text: text, ("patch", "-p1")),
        (lambda text: text.replace("\n", "\r\n"), ("git", "apply")),
        (lambda text: text.replace("\n", "\r\n").rstrip(), ("patch", "-p1")),
        (lambda text: "\ufeff" + text.replace("    ", "\t").rstrip(), ("git", "apply")),
    ],
)
def test_diff_keeps_the_file_as_it_was_saved(saved, command, tmp_path):
    path = tmp_path / "my models" / "net.py"
    path.parent.mkdir()
    path.write_bytes(saved(PLAIN).encode())
    apply(ek.draft_export(imported(path).Model(), (X,)).patch(tmp_path), tmp_path, command)
    assert path.read_bytes() == saved(SHIFTED).encode()


@pytest.mark.parametrize(
    ("folder", "root", "reason"),
    [("lib", "app", "outside the root"), ("app/site-packages", "app", "installed package")],
)
def test_other_peoples_files_are_not_patched(folder, root, reason, tmp_path):
    for each in (folder, root):
        (tmp_path / each).mkdir(parents=True, exist_ok=True)
    path = tmp_path / folder / "net.py"
    path.write_bytes(model_of(SHIFT).path.read_bytes())
    result = ek.draft_export(imported(path).Model(), (X,))
    assert result.patch(tmp_path / root) == ""
    (finding,) = result.left_out
    assert reason in finding.message and finding.fix == result.findings[0].fix


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [("net.py", b"x = 1\ry = 2\r", "carriage return"), ("a\n+++ b.py", b"", "control character")],
)
def test_file_that_a_diff_cannot_describe_is_not_patched(name, text, reason, tmp_path):
    (tmp_path / name).write_bytes(text)
    with pytest.raises(NoRewriteError, match=reason):
        SourceFile(str(tmp_path / name), tmp_path.resolve())


def test_file_that_changed_since_its_import_is_not_patched():
    model = model_of(SHIFT)
    result = ek.draft_export(model, (X,))
    model.path.write_text(model.path.read_text().replace("+ 1", "+ 2"))
    assert result.patch(model.path.parent) == ""
    assert "changed since it was imported" in result.left_out[0].message


def test_fix_that_fails_its_check_is_left_out_and_the_others_stay():
    # The rewrite makes `n` a tensor, which this model notices in a branch that the example skips.
    model = model_of("""
        x = x * float(x.max())
        n = x.sum().item()
        if n <= -0.5:
            x = x * isinstance(n, float)
        return x
    """)
    fixed, result = patched(model, X)
    assert "x.max().item()" in fixed.path.read_text() and "if n <= -0.5:" in fixed.path.read_text()
    (finding,) = result.left_out
    assert finding.lineno == FIRST_LINE + 2 and "differs from the original" in finding.message


def test_a_write_that_no_program_can_make_is_still_left_out():
    model = model_of("d['a'] = d['a'] + 1\nreturn d['a'] * float(d['a'].sum())", "d")
    result = ek.draft_export(model, ({"a": X},))
    assert ".item()" in result.patch(model.path.parent)
    (finding,) = result.left_out
    assert "d['a'] is replaced by the model" in finding.message


def test_a_buffer_that_the_model_writes_on_some_calls():
    model = model_of("self.seen += (x.sum() < 0)\nreturn x * float(x.sum()) + self.seen")
    model.seen = torch.nn.Buffer(torch.zeros(()))
    result = ek.draft_export(model, (X,))
    assert result.patch(model.path.parent) and result.left_out == ()
    assert model.seen == 0


@pytest.mark.parametrize(("error", "is_patched"), [("KeyError('x')", True), ("KeyError(3)", False)])
def test_a_raise_is_patched_only_if_the_error_stays_the_same(error, is_patched):
    model = model_of(f"if x.sum() < 0:\n    raise {error}\nreturn x + 1")
    result = ek.draft_export(model, (X,))
    assert bool(result.patch(model.path.parent)) == (result.left_out == ()) == is_patched


def test_parameters_that_other_inputs_write_are_restored():
    model = model_of("if x.sum() < 0:\n    self.weight.data.copy_(x)\nreturn x * self.weight")
    model.weight = torch.nn.Parameter(torch.ones(4))
    ek.draft_export(model, (X,)).patch(model.path.parent)
    assert model.weight.tolist() == [1, 1, 1, 1]


def test_diff_with_a_loop_warns_of_its_gradients():
    model = model_of("while x.norm() > 1:\n    x = x * 0.25\nreturn x")
    assert "do not train" in ek.draft_export(model, (X,)).patch(model.path.parent)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('"""A torch model."""\nfrom __future__ import annotations\nimport torch\n', 4),
        ("import os\nos.environ['A'] = '1'\nimport torch\nimport torch.nn\nimport zlib\n", 5),
        ('"""A model."""\nimport os\nx = 1\nimport zlib\n', 3),
        ("#!/usr/bin/env python\nx = 1\n", 2),
    ],
)
def test_where_an_import_goes(text, line, tmp_path):
    (path := tmp_path / "net.py").write_text(text)
    (edit,) = SourceFile(str(path), tmp_path.resolve()).importing(["import math"])
    assert edit.first == line


def test_misuse(tmp_path):
    result = ek.draft_export(model_of(SHIFT), (X,))
    assert result.left_out == result.findings
    with pytest.raises(TypeError, match="root"):
        result.patch(3)
    with pytest.raises(ek.UnsupportedError, match="must be a folder"):
        result.patch(tmp_path / "missing")
    with pytest.raises(ek.UnsupportedError, match="does not hold its model"):
        copy.copy(result).patch(tmp_path)
    with pytest.raises(ek.UnsupportedError, match="must run eagerly"):
        ek.draft_export(model_of("raise KeyError"), (X,)).patch(tmp_path)
