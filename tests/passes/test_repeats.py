"""The search and the rewrite, on traced graphs, which are much cheaper to make than programs."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from exportkit._graph.direct import direct_module
from exportkit._graph.stacks import common_stack, stack_in_call
from exportkit._passes.deduplicate.labels import Labels
from exportkit._passes.deduplicate.outline import outline_
from exportkit._passes.deduplicate.search import find_groups
from tests.passes.bodies import calls_in, count_ops, ops_of
from tests.support.generated import observe
from tests.support.programs import assert_same


def traced(function, *inputs):
    return make_fx(function, pre_dispatch=True)(*inputs)


def outlined(module):
    groups = find_groups(module.graph)
    outline_(module, groups)
    module.graph.lint()
    module.recompile()
    return groups


def block(x, constant=2.0):
    return ((x.sin() * constant).cos() + 1).tanh().exp().neg()


def bodies(module):
    return [ops_of(body) for body in module.children()]


BLOCK = ["sin", "mul", "cos", "add", "tanh", "exp", "neg"]


@pytest.mark.parametrize(
    ("first", "second"), [(1, 1.0), (1, True), (0.0, -0.0), (2.0, 2.0000001), (1.0, 1 + 0j)]
)
def test_constants_differ_by_type_and_value(first, second):
    module = traced(lambda x: (x * first, x * second, x * first), torch.ones(2))
    one, other, again = map(Labels().label, module.graph.output_node().args[0])
    assert one == again != other


def test_nan_matches_nan():
    module = traced(lambda x: block(block(x, float("nan")), float("nan")), torch.ones(2))
    outlined(module)
    assert bodies(module) == [BLOCK]


@pytest.mark.parametrize(
    "other", [torch.ones(2, 3).double(), torch.ones(3, 3), torch.ones(3, 2).t()], ids=str
)
def test_dtypes_shapes_and_strides_must_match(other):
    module = traced(lambda x, y: (block(x), block(y)), torch.ones(2, 3), other)
    assert not outlined(module)


def test_one_odd_copy_does_not_break_up_the_others():
    def forward(x):
        for index in range(9):
            x = block(block(x, 3.0), 5.0 if index == 4 else 4.0).erf()
        return x

    module = traced(forward, torch.ones(2))
    before = count_ops(module)
    outlined(module)
    assert count_ops(module) <= 2 * before // 9 + 2 * 8


def test_copies_that_take_turns_are_found():
    def forward(x, y):
        for op in (torch.sin, torch.cos, torch.tanh, torch.exp, torch.neg, torch.erf):
            x, y = op(x), op(y)
        return x, y

    module = traced(forward, torch.ones(2), torch.ones(2))
    outlined(module)
    assert bodies(module) == [["sin", "cos", "tanh", "exp", "neg", "erf"]]


def test_an_unrolled_loop_over_slices_shares_its_step():
    def forward(xs, h, w):
        for index in range(8):
            h = (h @ w + xs[index]).tanh().mul(0.5).sin()
        return h

    module = traced(forward, torch.ones(8, 2), torch.ones(2), torch.eye(2))
    outlined(module)
    assert len(calls_in(module)) == 8
    assert {"add", "tanh", "mul", "sin"} <= set(bodies(module)[0])


def _mutates_input(x, y):
    return block(x.add_(1)), block(y.add_(1))


def _returns_view(x, y):
    def part(t):
        view = t.view(-1)
        return view, block(view)

    return *part(x), *part(y)


def _returns_two_aliases(x, y):
    first = block(x)
    first_view = first.view(-1)
    second = block(y)
    return first, first_view, second, second.view(-1)


def _mutates_view(x, y):
    first, second = block(x).view(-1), block(y).view(-1)
    return first.add_(1), second


def _would_cycle(x, y):
    def part(t, constant):
        inner = block(t)
        return block(inner * constant + inner, 3.0)

    return part(x, 5), part(y, 6)


def _draws_between(x, y):
    first = block(x + torch.rand(2))
    early = torch.rand(2)
    between = torch.randn(5)
    return first, between, block(y + early)


def _wired_differently(x, y):
    def part(a, b):
        return block(a.cos() * b.tan())

    return part(x, x), part(x, y)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_mutates_input, "add_ (like add__1) stays outside a body: it would mutate an input"),
        (_returns_view, "would return an alias of its input"),
        (_returns_two_aliases, "would return two aliases of one tensor"),
        (_mutates_view, "would return a view that is mutated later"),
        (_would_cycle, "could create a cycle"),
        (_draws_between, "could reorder effects"),
        (_wired_differently, "wired differently"),
    ],
)
def test_what_a_call_cannot_keep_stays_outside_and_is_logged(forward, reason, caplog):
    module = traced(forward, torch.ones(4, 2), torch.ones(4, 2))
    with caplog.at_level(logging.DEBUG, "exportkit.deduplicate"):
        assert outlined(module)
    assert reason in caplog.text
    x, y = torch.randn(2, 4, 2)
    actual = observe(direct_module(module), (x.clone(), y.clone()))
    assert_same(actual, observe(forward, (x.clone(), y.clone())))


def test_regions_inside_an_open_autocast_block_stay():
    def forward(x):
        with torch.autocast("cpu"):
            return block(block(x))

    assert not outlined(traced(forward, torch.ones(2)))


def _stack(*paths):
    return {f"L__self__{path}": (path.partition("@")[0], "Module") for path in ("", *paths)}


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=3), min_size=1, max_size=4))
def test_the_common_stack_is_the_longest_shared_prefix(paths):
    graph = torch.fx.Graph()
    nodes = [graph.placeholder("x") for _ in paths]
    for node, path in zip(nodes, paths, strict=True):
        node.meta["nn_module_stack"] = _stack(*(".".join(path[: n + 1]) for n in range(len(path))))
    depth = max(n for n in range(4) if all(len(p) >= n and p[:n] == paths[0][:n] for p in paths))
    assert list(common_stack(nodes)) == list(nodes[0].meta["nn_module_stack"])[: depth + 1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (["h.0"], ["h.0", "h.0.mlp"]),
        (["h.11"], ["h.11", "h.11.mlp"]),
        (["h.0@1"], ["h.0@1", "h.0.mlp@1"]),
    ],
)
def test_a_body_s_stack_moves_to_its_call(call, expected):
    assert stack_in_call(_stack("h.0", "h.0.mlp"), _stack(*call)) == _stack(*expected)
