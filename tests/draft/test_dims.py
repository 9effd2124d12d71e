"""Findings of the kind `guard_added`."""

from dataclasses import dataclass

import pytest
import sympy
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.export import Dim
from torch.utils._sympy.functions import FloorDiv, Mod

import exportkit as ek
from exportkit._draft.dims.solver import DimSolver
from exportkit._torch.shapes.declared_dims import DeclaredAxis
from tests.draft.support import FIRST_LINE, model_of, option, pasted
from tests.support.programs import assert_same, assert_sound, module_of

A, B = Dim("a"), Dim("b", max=64)


def inputs(a, b):
    return torch.randn(a, 2), torch.randn(b, 2)


@pytest.mark.parametrize(
    ("body", "words", "example", "taken", "refused"),
    [
        ("return x + torch.ones(6, 2), y", "a is fixed at 6", (6, 4), (6, 9), (5, 4)),
        ("return x if len(x) else y", "a is fixed at 6", (6, 4), (6, 9), (5, 4)),
        ("return x if x.shape[0] < 10 else y", "a must be at most 9", (6, 4), (9, 3), (10, 4)),
        ("return x if y.shape[0] // 2 > 1 else y", "b must be at least 4", (6, 5), (3, 4), (3, 3)),
        (
            "return x if x.shape[0] < y.shape[0] else y",
            "a must be at most 63",
            (4, 6),
            (8, 9),
            (9, 9),
        ),
        ("return x + y", "b must be a and at most 64", (4, 4), (9, 9), (9, 8)),
        ("return torch.cat([x, x])[1:] + y", "b must be 2 * a - 1", (4, 7), (5, 9), (5, 8)),
        ("return x.reshape(-1, 3, 2), y", "a must be 3 * a_over_3", (12, 4), (9, 5), (10, 5)),
        ("return x if x.shape[0] % 3 else y", "cannot state", (4, 4), (8, 5), (9, 5)),
    ],
)
def test_corrected_shapes_are_as_wide_as_the_code_allows(body, words, example, taken, refused):
    model, example = model_of(body, "x, y"), inputs(*example)
    result = ek.draft_export(model, example, dynamic_shapes={"x": {0: A}, "y": (B, None)})
    (finding,) = result.findings
    assert (finding.kind, finding.lineno) == ("guard_added", FIRST_LINE)
    assert words in finding.message
    shapes = pasted(option(finding, "dynamic_shapes"))["dynamic_shapes"]
    plain = torch.export.export(model, example, dynamic_shapes=shapes)
    for module in (result.program.module(), plain.module()):
        args = inputs(*taken)
        assert_same(module(*args), model(*args))
        with pytest.raises((AssertionError, RuntimeError)):
            module(*inputs(*refused))


def test_only_lines_that_break_the_declaration_are_blamed():
    model = model_of(
        """
        x = x + 1 if x.shape[0] < 100 else x
        x = x + 1 if y.shape[0] < 20 else x
        x = x + 1 if x.shape[0] < 20 else x
        return x + y.view(4, 2).sum()
        """,
        "x, y",
    )
    shapes = [{0: Dim("a", max=50)}, {0: Dim.DYNAMIC}]
    result = ek.draft_export(model, inputs(6, 4), dynamic_shapes=shapes)
    assert [f.lineno - FIRST_LINE for f in result.findings] == [2, 3]
    assert result.dynamic_shapes["x"][0].max == 19
    assert result.dynamic_shapes["y"] == {0: Dim.STATIC}
    assert_sound(result.program)


def test_auto_may_be_fixed():
    model = model_of("return x + torch.ones(6, 2)")
    assert ek.draft_export(model, inputs(6, 4)[:1], dynamic_shapes=({0: Dim.AUTO},)).ok


@pytest.mark.parametrize("dim", [A, Dim.DYNAMIC])
def test_example_of_size_one_is_no_finding(dim):
    result = ek.draft_export(model_of("return x + 1"), (torch.ones(1),), dynamic_shapes=({0: dim},))
    assert result.ok
    assert result.program.module()(torch.ones(5)).shape == (5,)


@pytest.mark.parametrize(
    ("body", "refused"),
    [
        ("return x[: x.shape[0] // 10] + 1", None),
        ("return x[: x.shape[0] - x.shape[0] // 4] + 1", None),
        ("return x + 1 if x.shape[0] - x.shape[0] // 2 <= 4000 else x", 8001),
    ],
)
def test_no_limit_is_invented(body, refused):
    model, shapes = model_of(body), ({0: Dim("n", min=100, max=16000)},)
    module = ek.draft_export(model, (torch.ones(400),), dynamic_shapes=shapes).program.module()
    for size in (100, (refused or 16001) - 1):
        assert_same(module(torch.ones(size)), model(torch.ones(size)))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(refused or 16001))


def test_model_made_of_torch_layers_alone():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    result = ek.draft_export(model, inputs(6, 4)[:1], dynamic_shapes=((A, B),))
    (finding,) = result.findings
    assert "F.linear" in finding.source
    assert result.dynamic_shapes["input"][1] == Dim.STATIC


def test_dynamic_int():
    model = model_of("return sum(x for _ in range(n))", "x, n")
    result = ek.draft_export(model, (torch.ones(2), 3), dynamic_shapes={"n": Dim.DYNAMIC})
    assert "n is fixed at 3" in result.findings[0].message
    torch.export.export(model, (torch.ones(2), 3), dynamic_shapes=result.dynamic_shapes)


@ek.register_dataclass
@dataclass
class Batch:
    image: torch.Tensor
    mask: torch.Tensor


def test_takes_the_forms_that_export_takes():
    model = module_of(lambda self, batch, **rest: batch.image + batch.mask + rest["bias"])
    x = torch.ones(4)
    args, kwargs = (Batch(x, x),), {"bias": x}
    shapes = {"batch": {"image": {0: A}, "mask": {0: B}}, "bias": {0: A}}
    result = ek.draft_export(model, args, kwargs, dynamic_shapes=shapes)
    assert [finding.kind for finding in result.findings] == ["guard_added"]
    for program in (
        result.program,
        ek.export(model, args, kwargs, dynamic_shapes=result.dynamic_shapes),
    ):
        a, b, c = torch.randn(3, 7)
        assert_same(program.module()(Batch(a, b), bias=c), a + b + c)


S, T = sympy.symbols("s t", integer=True, positive=True)
SMALL = st.integers(2, 6)
GUARDS = st.one_of(
    st.builds(lambda s, n: s < 7 * n, st.sampled_from([S, T]), SMALL),
    st.builds(lambda s, k, n: FloorDiv(s, k) > n, st.sampled_from([S, T]), SMALL, SMALL),
    st.builds(lambda s, k: sympy.Eq(Mod(s, k), 0), st.sampled_from([S, T]), SMALL),
    st.builds(lambda k, n: sympy.Eq(T, (k // 2) * S + n - 2), SMALL, SMALL),
)


@example([sympy.Eq(Mod(T, 5), 0), FloorDiv(T, 2) > 2], (8, 25))
@given(st.lists(GUARDS, max_size=4), st.sampled_from([(12, 12), (12, 24), (8, 25), (30, 6)]))
def test_solver_keeps_the_example_and_only_sizes_that_pass(guards, example):
    def holds(guard, sizes):
        return bool(guard.subs(dict(zip((S, T), sizes, strict=True))))

    guards = [guard if holds(guard, example) else ~guard for guard in guards]
    # torch itself keeps an inequality between two dims.
    guards = [g for g in guards if isinstance(g, sympy.Eq) or len(g.free_symbols) == 1]
    axes = [
        DeclaredAxis(0, s.name, n, s, s.name, 2, 40) for s, n in zip((S, T), example, strict=True)
    ]
    solver = DimSolver(axes)
    for guard in guards:
        solver.require(guard)
    first, second = forms = [solver.form(axis) for axis in axes]

    def sizes(form):
        roots = range(form.root.low, form.root.high + 1) if form.root else [0]
        return [form.slope * root + form.offset for root in roots]

    if first.root and first.root is second.root:
        kept = list(zip(sizes(first), sizes(second), strict=True))
    else:
        kept = [(s, t) for s in sizes(first) for t in sizes(second)]
    assert example in kept
    assert all(2 <= size <= 40 for pair in kept for size in pair)
    if not any(form.root and form.root.loose for form in forms):
        assert all(holds(guard, pair) for guard in guards for pair in kept[:: len(kept) // 9 + 1])
