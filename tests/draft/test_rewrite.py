"""The rewrites by themselves, run eagerly. No check stands between them and the oracle here."""

import textwrap

import pytest
import torch
from hypothesis import assume, given, reject
from hypothesis import strategies as st

from exportkit._draft.rewrite.api import Depth, rewrite_inner_lines, rewrite_line
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.sorts import Sort
from tests.draft.functions import UNUSED_BRANCH, bodies, calls
from tests.support.programs import assert_same
from tests.support.properties import examples

SEEN = {"x": {Sort.FLOAT_TENSOR}, "y": {Sort.FLOAT_TENSOR}}


def source_of(body):
    return "def f(x, y):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")


def rewritten(body, style=Style.PLAIN):
    lines = source_of(body).split("\n")
    editor = Editor(lines, 1, SEEN, set())
    editor.style = style
    for line in range(2, len(lines) + 1):
        rewrite_line(editor, line, Depth.SIZES)
        rewrite_inner_lines(editor, lambda inner: rewrite_line(editor, inner, Depth.DATA))
    return "\n".join([*editor.imports, *(text for text, _ in editor.result())])


def assert_kept(body, source, seed=0):
    """Both the results and what is left in the arguments must agree."""
    old, new = {"torch": torch}, {"torch": torch}
    exec(source_of(body), old)
    exec(source, new)
    for call in calls(seed):
        ours, theirs = ([each.clone() for each in call] for _ in range(2))
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            assert_same((new["f"](*ours), ours), (old["f"](*theirs), theirs))


@examples(10)
@given(bodies(5), st.sampled_from(Style), st.integers(0, 99))
def test_rewrites_keep_what_a_function_does(body, style, seed):
    try:
        source = rewritten(body, style)
    except NoRewriteError as error:
        assume(UNUSED_BRANCH not in str(error))
        # A rewritten inner loop reshapes what it carries, so an outer one may not write into that.
        assert "a view of another tensor" in str(error) and "+=" in body
        reject()
    assert any(name in source for name in ("torch.cond(", "torch.where(", "torch.while_loop("))
    assert source.count("# a comment") >= body.count("# a comment")
    assert_kept(body, source, seed)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if x.sum() > 0: x = x + 1\nreturn x", "x = torch.where(x.sum() > 0, x + 1, x)"),
        ("s = 2.0 if x.sum() > 0 else 0.5\nreturn x * s", "torch.where(x.sum() > 0, 2.0, 0.5)"),
        ("if x.sum() > 0:  # why\n    x[0] = 1\nreturn y", "x.copy_(new_x)"),
        ("k = x[x > 1]\nif k.numel() and k.max() > 2:\n    y = y.sin()\nreturn y", "lambda"),
        ("n = 0\nif x.sum() > 0:\n    n += 1\n    y = y.sin()\nreturn y * n", "(y, n=n)"),
        ("while True:\n    z = x / 2\n    x = z\n    if z.norm() < 1:\n        return z", "None"),
        ("t = 1.0\nwhile x.norm() * t > 1:\n    t = t / 2\nreturn x * t", "torch.float64"),
        (
            "for s in (1, 2):\n    if x.sum() > s:\n        break\nelse:\n    y = -y\nreturn y",
            "done is None",
        ),
        (
            "out = []\nfor i, (a, b) in enumerate(zip(x, y)):\n    out.append((a * b + i)[None])\n"
            "return torch.cat(out)",
            "out.flatten(0, 1)",
        ),
        (
            "h = x[0]\nout = []\nfor t in reversed(range(len(x))):\n    h = h * 0.5 + y[t]\n"
            "    out.append(h)\nreturn torch.stack(out)",
            "scan(",
        ),
        ("if x.argmax() in (0, 2):\n    y = y.sin()\nreturn y", "torch.as_tensor((0, 2), "),
        ("return x * int(x.sum()) * float(x.argmax())", "x.sum().long().item()"),
    ],
)
def test_form(body, expected):
    source = rewritten(body)
    assert expected in source
    assert ("# why" in source) == ("# why" in body)
    assert_kept(body, source)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("if x.sum() > 0:\n    y.seen = x\nreturn y", "changes `y.seen`"),
        ("z = []\nif x.sum() > 0:\n    z.append(x)\nreturn z", "with `append`"),
        ("if x.sum() > 0:\n    z = x[0]\n    z += 1\n    y = -y\nreturn y", "a view"),
        ("g = lambda: y\nif x.sum() > 0:\n    y = y.sin()\n    x = g()\nreturn x", "another scope"),
        ("if x.sum() > 0:\n    raise OSError(2, 'x')\nreturn x", "can only raise"),
        ("try:\n    if x.sum() > 0:\n        raise OSError()\nexcept OSError:\n    pass", "`try`"),
        ("if x.sum() > 0:\n    return None\nreturn x", "a constant"),
        ("if x.sum() > 0:\n    z = x.sin()\nreturn z", "only one branch sets `z`"),
        ("for s in (1, 2):\n    if x.sum() > s:\n        break\nreturn x * s", "read after"),
        (
            "for i in range(2, len(x)):\n    z = y * 2\n    if z.sum() > i:\n        return z\n"
            "return x",
            "may have no turns",
        ),
    ],
)
def test_refusal(body, reason):
    with pytest.raises(NoRewriteError, match=reason):
        rewritten(body)


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("on = True\nif not (on or x.sum() > 0):\n    x = x.sin()\nreturn x", [1.0]),
        ("s = x.max().item()\nif s >= 0.7:\n    x = x / s\nreturn x", [0.7]),
        ("e = 1.0\nwhile e > 0.1:\n    x = x / 2\n    e = x.max().item()\nreturn x", [0.2]),
        ("r = 0.7 if x.sum() > 0 else 0.5\nreturn x * int(90 * r)", [1.0]),
        ("return x * int(len(x) * RATIO)", [1.0, 2.0, 3.0]),
        ("d = (x > 0).sum()\nif d > 0 and 9 // d > 1:\n    x = x + 1\nreturn x", [-1.0]),
    ],
)
def test_input_that_a_check_is_unlikely_to_draw(body, values):
    old, new = ({"torch": torch, "RATIO": 0.5} for _ in range(2))
    exec(source_of(body), old)
    exec(rewritten(body), new)
    with torch.compiler.set_stance("force_eager"):
        assert_same(new["f"](torch.tensor(values), None), old["f"](torch.tensor(values), None))


def test_a_test_is_removed_only_if_its_branch_does_nothing_else():
    body = "x = x * 1\nbad = x < 0\nif bad.any():\n    {}\n    x[bad] = 0\nreturn x"
    assert "bad.any()" not in rewritten(body.format("y = x[bad]"), Style.OTHER_FORM)
    assert "bad.any()" in rewritten(body.format("print('clipped')"), Style.OTHER_FORM)
    for work in ("LOG.append('clipped')", "STATS.clipped += 1", "COUNTS['clipped'] += 1"):
        with pytest.raises(NoRewriteError, match="it changes"):
            rewritten(body.format(work), Style.OTHER_FORM)


def test_no_gradient_is_added():
    assert "where" not in rewritten("if x.isfinite().all():\n    x = x * x\nreturn x")
    namespace = {"torch": torch}
    exec(rewritten("s = x.max().item()\nif s > 1:\n    y = y / s\nreturn s * y"), namespace)
    with torch.compiler.set_stance("force_eager"):
        x = torch.ones(2, requires_grad=True)
        assert not namespace["f"](x, torch.ones(2)).requires_grad


def test_a_raise_becomes_a_check_of_the_same_error():
    namespace = {"torch": torch}
    exec(rewritten("if (x < 0).any():\n    raise KeyError('negative')\nreturn x"), namespace)
    assert namespace["f"](torch.ones(2), None).tolist() == [1, 1]
    with pytest.raises(KeyError, match="negative"):
        namespace["f"](-torch.ones(2), None)
