import collections
import copy
import operator

import pytest
import torch
from torch import fx, nn

import exportkit as ek
from tests.support.programs import assert_same, assert_sound, module_of

Pair = collections.namedtuple("Pair", "low high")
X = torch.tensor([[1.0, -2.0], [3.0, 4.0]])


class KeepingCalls(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, fx.GraphModule) or super().is_leaf_module(module, name)


def traced(forward, **attributes):
    """A graph module in which calls of other graph modules stay calls."""
    root = module_of(forward, **attributes)
    return fx.GraphModule(root, KeepingCalls().trace(root))


def calls(module):
    return [node.target for node in module.graph.find_nodes(op="call_module")]


def snapshot(module):
    graphs = [(str(m.graph), m.code) for m in module.modules() if isinstance(m, fx.GraphModule)]
    return graphs, list(module.state_dict()), [name for name, _ in module.named_modules()]


def assert_inlines(module, *args, remaining=()):
    """Inlining keeps the results, the state's keys and the callees."""
    args = args or (X,)
    expected, keys = module(*copy.deepcopy(args)), list(module.state_dict())
    callees = {callee: snapshot(callee) for callee in module.children()}
    ek.inline_all_(module)
    module.graph.lint()
    assert calls(module) == list(remaining)
    assert_same(module(*copy.deepcopy(args)), expected)
    assert list(module.state_dict()) == keys
    assert {callee: snapshot(callee) for callee in callees} == callees


def scale(self, x, factor=2, shift=None):
    return x * factor + 1


def push(items, item):
    items.append(item)


fx.wrap("push")

ARGUMENTS = {
    "keyword": (scale, lambda f, x: f(factor=x + 1, x=x)),
    "default": (scale, lambda f, x: f(x)),
    "literal": (scale, lambda f, x: f(x, 3.5)),
    "same node twice": (scale, lambda f, x: f(x, x)),
    "list": (lambda self, xs: torch.cat(xs) + xs[-1].sum(), lambda f, x: f([x, x * 2])),
    "sliced list": (lambda self, xs: torch.cat(xs[1:]), lambda f, x: f([x, x * 2, -x])),
    "dict": (lambda self, d: d["a"] - d["b"][0], lambda f, x: f({"a": x, "b": (x * 3,)})),
    "namedtuple": (lambda self, p: p.high - p[0], lambda f, x: f(Pair(x, x * 2))),
    "star": (lambda self, *xs, **kw: xs[1] * kw["k"], lambda f, x: f(x, x + 1, k=4)),
    "negative base": (lambda self, b, x: b**x, lambda f, x: f(-2, x)),
    "method of a literal": (lambda self, n, x: x * n.bit_length(), lambda f, x: f(5, x)),
    "appended to": (lambda self, xs: (xs.append(xs[0]), torch.cat(xs)), lambda f, x: f([x])),
    "edited": (lambda self, xs: (push(xs, xs[0]), torch.cat(xs)), lambda f, x: f([x])),
    "edited inside": (
        lambda self, d: (d["a"].append(d["b"]), torch.cat(d["a"])),
        lambda f, x: f({"a": [x], "b": -x}),
    ),
}
RESULTS = {
    "dict": (lambda self, x: {"a": x + 1, "b": -x}, lambda f, x: f(x)["b"]),
    "nested": (lambda self, x: (x + 1, [{"k": -x}]), lambda f, x: f(x)[1][0]["k"]),
    "None": (lambda self, x: None, lambda f, x: (f(x), x)),
    "None inside": (lambda self, x: (None, -x, 3), lambda f, x: [(r := f(x))[0], r[1] * r[2]]),
    "tuple used whole": (lambda self, x: (x, -x), lambda f, x: (torch.cat(r := f(x)), r[-1], r)),
    "its input": (lambda self, x: x, lambda f, x: f(x) + 1),
    "one value twice": (lambda self, x: (y := -x, y), lambda f, x: (r := f(x))[0] * r[1]),
    "namedtuple": (lambda self, x: Pair(x, -x), lambda f, x: f(x).high),
    "method of a dict": (lambda self, x: {"a": -x}, lambda f, x: f(x).pop("a")),
    "negative base": (lambda self, x: -2, lambda f, x: f(x) ** x),
    "index of its own": (lambda self, x: (x, -x, 1), lambda f, x: (r := f(x))[r[2]]),
    "computed index": (lambda self, x: (x, -x), lambda f, x: f(x)[x.dim() - 1]),
}


@pytest.mark.parametrize(
    ("callee", "call"),
    [*ARGUMENTS.values(), *RESULTS.values()],
    ids=[*(f"takes {name}" for name in ARGUMENTS), *(f"returns {name}" for name in RESULTS)],
)
def test_call_forms(callee, call):
    assert_inlines(traced(lambda self, x: call(self.f, x), f=traced(callee)))


def test_indexing_is_folded():
    callee = traced(lambda self, d: {"out": [d["a"][0] * 2]})
    module = traced(lambda self, x: self.f({"a": [x]})["out"][0], f=callee)
    assert_inlines(module)
    assert [node.name for node in module.graph.nodes] == ["x", "mul", "output"]
    assert not list(module.children())


def test_one_of_two_calls():
    callee = traced(scale)
    module = traced(lambda self, x: self.f(self.f(x), 5), f=callee)
    expected = module(X)
    ek.inline_node_(module.graph.find_nodes(op="call_module")[0])
    assert calls(module) == ["f"]
    assert module.f is callee
    assert_same(module(X), expected)
    assert_inlines(module)


def test_dotted_target_with_clashing_weights_and_modules():
    def layer(**more):
        return {"weight": nn.Parameter(torch.randn(2)), "linear": nn.Linear(2, 2), **more}

    inner = traced(lambda self, x: self.linear(x) * self.weight, **layer())
    module = traced(
        lambda self, x: self.linear(self.blocks[0](self.blocks[0](x))) + self.weight,
        **layer(blocks=nn.ModuleList([inner])),
    )
    assert_inlines(module, remaining=["blocks.0.linear", "blocks.0.linear", "linear"])
    module.double()(X.double()).sum().backward()
    assert all(weight.grad is not None for weight in module.parameters())


def test_mutation_of_a_buffer_and_of_an_argument():
    def forward(self, x):
        self.count.add_(x.sum())
        x.mul_(self.count)

    callee = traced(forward, count=nn.Buffer(torch.zeros(())))
    callee.register_buffer("unused", torch.ones(1))
    module = traced(lambda self, x: (self.f(x), self.f(x), x)[2], f=callee)
    reference = copy.deepcopy(module)
    ek.inline_all_(module)
    assert list(module.state_dict()) == ["f.count", "f.unused"]
    assert_same(module(X.clone()), reference(X.clone()))
    assert_same(module.f.count, reference.f.count)


def nested():
    inner = traced(lambda self, x: self.linear(x).sin(), linear=nn.Linear(2, 2))
    outer = traced(lambda self, x: self.inner(self.inner(x) + 1), inner=inner)
    return traced(lambda self, x: self.outer(x) * self.outer(-x), outer=outer)


def test_nested_calls():
    assert_inlines(nested(), remaining=["outer.inner.linear"] * 4)


def test_one_node_is_one_level():
    module = nested()
    ek.inline_node_(module.graph.find_nodes(op="call_module")[0])
    assert calls(module) == ["outer.inner", "outer.inner", "outer"]


def test_where_is_asked_once_for_each_call():
    module, asked = nested(), []
    ek.inline_all_(module, lambda node: asked.append(node) or node.target == "outer")
    assert calls(module) == ["outer.inner"] * 4
    assert [node.name for node in asked] == ["outer", "inner", "inner_1", "outer_1"]


def test_metadata_is_copied():
    callee = traced(lambda self, x: x.sin().cos())
    _, sin, cos, _ = callee.graph.nodes
    sin.meta = {"custom": {"tag": 1}, "stack_trace": "inside"}
    module = traced(lambda self, x: self.f(x), f=callee)
    (call,) = module.graph.find_nodes(op="call_module")
    call.meta = {"stack_trace": "outside", "val": X}
    ek.inline_node_(call)
    _, new_sin, new_cos, _ = module.graph.nodes
    assert new_sin.meta == sin.meta
    assert new_sin.meta["custom"] is not sin.meta["custom"]
    assert new_cos.meta == {"stack_trace": "outside", "val": X}
    assert cos.meta == {}


@pytest.mark.parametrize("result", [dict, collections.OrderedDict])
@pytest.mark.parametrize("literal", [True, False], ids=["written out", "computed"])
def test_the_module_of_a_program_as_callee(result, literal):
    def forward(self, pair, *, k):
        return result(out=self.linear(pair[0]) * pair[1] + k)

    model = module_of(forward, linear=nn.Linear(2, 2))
    callee = torch.export.export(model, ((X, -X),), {"k": X + 1}).module()
    module = traced(
        lambda self, x: self.f((x, -x) if literal else (x * 2).repeat(2, 1).chunk(2), k=x), f=callee
    )
    assert_inlines(module, remaining=["f._guards_fn"])
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(3, 2))


def test_bodies_of_higher_order_ops_with_one_name():
    def branching(function):
        model = module_of(lambda self, x: torch.cond(x.sum() > 0, function, torch.neg, (x,)))
        return torch.export.export(model, (X,)).graph_module

    first, second = branching(lambda x: x.sin()), branching(lambda x: x.cos())
    module = traced(lambda self, x: self.g(self.f(self.f(x)[0])[0]), f=first, g=second)
    assert_inlines(module)
    assert len(list(module.children())) == 4
    assert_sound(torch.export.export(module, (X,)))


def hooked(module):
    module.f.register_forward_hook(lambda *_: X)


def with_own_code(module):
    module.f.graph.on_generate_code(lambda _: lambda lines: ["x = -x\n", *lines])


def misspelled(module):
    module.graph.find_nodes(op="call_module")[-1].kwargs = {"fact": 1}


def without_weight(module):
    del module.f.weight


def out_of_order(module):
    module.f.graph.output_node().prepend(module.f.graph.find_nodes(op="get_attr")[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (hooked, "the hooks of 'f' would no longer run"),
        (with_own_code, "code that is not in its graph"),
        (misspelled, "unexpected keyword argument 'fact'"),
        (without_weight, "'weight', which its module lacks"),
        (out_of_order, "uses a value before it is made"),
    ],
)
def test_a_refusal_changes_nothing(spoil, message):
    callee = traced(lambda self, x: x * self.weight, weight=nn.Parameter(X))
    module = traced(lambda self, x: self.f(self.good(x)), f=callee, good=traced(scale))
    spoil(module)
    before = snapshot(module)
    with pytest.raises(ek.GraphError, match=message):
        ek.inline_all_(module)
    with pytest.raises(ek.GraphError, match=message):
        ek.inline_node_(module.graph.find_nodes(op="call_module")[-1])
    assert snapshot(module) == before


def test_nodes_that_are_no_calls_of_a_graph():
    module = traced(lambda self, x: self.relu(self.f(x)) + 1, relu=nn.ReLU(), f=traced(scale))
    _, call, relu, add, _ = module.graph.nodes
    ek.inline_node_(call)
    for node, message in [(call, "erased"), (relu, "ReLU, which has no graph"), (add, "only a")]:
        with pytest.raises(ek.GraphError, match=message):
            ek.inline_node_(node)
    with pytest.raises(ek.GraphError, match="has no module"):
        ek.inline_node_(fx.Graph().call_module("f"))
    with pytest.raises(TypeError, match="must be a GraphModule, but got a ReLU"):
        ek.inline_all_(nn.ReLU())


def test_recursion_is_refused():
    module = nested()
    vars(module.outer)["inner"] = module
    with pytest.raises(ek.GraphError, match="recursive"):
        ek.inline_all_(module)


def test_an_index_that_is_out_of_range_still_fails():
    module = traced(lambda self, x: self.f(x)[2], f=traced(lambda self, x: (x, x)))
    ek.inline_all_(module)
    assert module.graph.find_nodes(op="call_function", target=operator.getitem)
    with pytest.raises(IndexError):
        module(X)


@pytest.mark.parametrize(
    ("taken", "name"),
    [((), "body"), (("body",), "callee_body"), (("body", "callee_body"), "callee_body_1")],
)
def test_an_inlined_body_gets_a_name_that_the_parent_does_not_use(taken, name):
    body = torch.fx.symbolic_trace(lambda x: x.neg())
    inner, outer = torch.fx.Graph(), torch.fx.Graph()
    operands = (inner.placeholder("x"),)
    wrap = torch.ops.higher_order.wrap_with_set_grad_enabled
    inner.output(inner.call_function(wrap, (False, inner.get_attr("body"), *operands)))
    outer.output(outer.call_module("callee", (outer.placeholder("x"),)))
    parent = torch.fx.GraphModule({"callee": torch.fx.GraphModule({"body": body}, inner)}, outer)
    vars(parent).update(dict.fromkeys(taken))
    ek.inline_all_(parent)
    assert dict(parent.named_children()) == {name: body}
    assert parent(torch.ones(1)) == -1
