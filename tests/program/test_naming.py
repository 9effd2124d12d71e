import builtins
import keyword
import re

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit._graph.walk import all_nodes, graph_modules, placeholders
from tests.program.snapshots import snapshot
from tests.support.generated import assert_same_calls, on_tour, recipes
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import FORMS, IN_DEPTH, program_of


def names(module):
    return [node.name for node in placeholders(module.graph)]


def scrambled(program):
    program = ek.copy_program(program)
    ek.name_placeholders_(program, {name: f"v{i}" for i, name in enumerate(names(program))})
    return program


def assert_valid_names(program):
    for module in graph_modules(program.graph_module):
        used = [node.name for node in module.graph.nodes]
        assert len(set(used)) == len(used)
        assert all(name.isidentifier() and not keyword.iskeyword(name) for name in used)
        assert not set(used) & {*dir(builtins), *module.forward.__globals__, "self"}
        assert [node.target for node in placeholders(module.graph)] == names(module)


def stateful(self, x, y, *, scale):
    torch.ops.aten._print("")
    self.count.add_(1)
    y.mul_(2)
    return self.head(x["a"] * x["b"][0] * x["b"][1]) * self.table + y * scale


@pytest.fixture(scope="module")
def program():
    model = module_of(stateful, head=nn.Linear(2, 2), table=torch.ones(2))
    model.count = nn.Buffer(torch.zeros(1))
    x = {"a": torch.randn(2), "b": [torch.randn(2), torch.randn(2)]}
    return export(model, (x, torch.randn(2)), {"scale": 3}).run_decompositions()


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["live", "loaded"])
def test_names_follow_arguments_and_state(program, prepare):
    renamed = prepare(scrambled(program))
    ek.name_placeholders_(renamed)
    assert names(renamed) == [
        *("token", "p_head_weight", "p_head_bias", "b_count", "c_table"),
        *("x_a", "x_b_0", "x_b_1", "y", "scale"),
    ]
    assert list(renamed.graph_signature.user_inputs_to_mutate.values()) == ["y"]
    assert_sound(renamed, like=program)


def test_overrides_may_swap_names_and_displace_nodes(program):
    renamed = ek.copy_program(program)
    (result,) = program.graph_signature.user_outputs
    ek.name_placeholders_(renamed, {"x_a": "y", "y": "x_a", "x_b_0": result, "x_b_1": "b_count"})
    assert names(renamed)[3:] == ["b_count_1", "c_table", "y", result, "b_count", "x_a", "scale"]
    assert list(renamed.graph_signature.user_inputs_to_mutate.values()) == ["x_a"]
    assert_sound(renamed, like=program)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"x_c": "z"}, "did you mean x_[ab]"),
        ({"y": "class"}, "keyword"),
        ({"y": "torch"}, "global"),
        ({"y": "a.b"}, "identifier"),
        ({"y": "z", "x_a": "z"}, "both"),
    ],
)
def test_bad_overrides_change_nothing(program, wanted, message):
    before = str(program)
    with pytest.raises(ek.GraphError, match=message):
        ek.name_placeholders_(program, wanted)
    assert str(program) == before


def test_preserved_module_signatures_follow():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    program = export(model, (torch.ones(2),), preserve_module_call_signature=("0",))
    before = ek.copy_program(program)
    ek.name_placeholders_(program, {"input": "linear"})
    call = program.module_call_graph[1].signature
    assert [argument.name for argument in (*call.inputs, *call.outputs)] == ["linear", "linear_1"]
    assert_sound(program, like=before)


def guarded(self, **kwargs):
    first, *others = kwargs.values()
    return sum(others, first * (2 if first.shape[0] != 5 else 3))


def test_awkward_keywords_are_renamed_with_their_guards():
    kwargs = {key: torch.randn(3) for key in ("a.b", "a_b", "torch", "input")}
    program = export(module_of(guarded), (), kwargs)
    ek.name_placeholders_(program)
    assert names(program) == ["a_b", "a_b_1", "torch_1", "input_1"]
    assert list(program.example_inputs[1]) == ["a_b_1", "a_b", "torch_1", "input"]
    assert_sound(program)
    assert_same(program.module()(**program.example_inputs[1]), guarded(None, **kwargs))


def test_an_argument_that_shadows_a_global_is_renamed_with_its_guards():
    def forward(self, device):
        return device + torch.ones(1, device="cpu") * (2 if device.shape[0] != 5 else 3)

    program = export(module_of(forward), (torch.ones(3),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    ek.name_placeholders_(program)
    assert_sound(program)
    assert_same(program.module()(torch.ones(4)), torch.full((4,), 3.0))
    with pytest.raises(AssertionError, match=r"device_1.size\(\)\[0\] != 5"):
        program.module()(torch.ones(5))


def nested(self, x, w):
    def step(i, y):
        return i + 1, torch.cond(y.sum() > 0, lambda y: y * w, lambda y: y - w, (y,))

    _, y = torch.while_loop(lambda i, y: i < 2, step, (torch.zeros((), dtype=torch.int64), x))
    return y


def wrapped(self, x, w):
    with torch.autocast("cpu", enabled=False):
        y = x + w
    with torch.no_grad():
        return y * w


def mapped(self, x, w):
    return torch._higher_order_ops.map(lambda row: row * w, x)


def scanned(self, x, w):
    return torch._higher_order_ops.scan(lambda total, row: (total + row, total * row), w, x)


def invoked(self, x, w):
    return torch.ops.higher_order.invoke_subgraph(BODY, "product", x, w)


BODY = make_fx(lambda a, b: (a * b,))(torch.ones(3, 2), torch.ones(2))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (wrapped, [["rows", "gain"], ["getitem", "gain"]]),
        (mapped, [["rows", "gain"]]),
        (scanned, [["gain", "rows"]]),
        (invoked, [["rows", "gain"]]),
    ],
)
def test_bodies_take_the_names_of_their_operands(forward, expected):
    program = export(module_of(forward), (torch.randn(3, 2), torch.randn(2)))
    result = program.module()(*program.example_inputs[0])
    before = ek.copy_program(program)
    ek.name_placeholders_(program, {"x": "rows", "w": "gain"})
    assert [names(body) for body in graph_modules(program.graph_module)[1:]] == expected
    assert_sound(program, like=before)
    assert_same(program.module()(*program.example_inputs[0]), result)


def test_names_reach_nested_bodies():
    program = export(module_of(nested), (torch.ones(2), torch.ones(2)))
    before = ek.copy_program(program)
    ek.name_placeholders_(program, {"x": "start", "w": "gain"})
    root = program.graph_module
    loop = root.while_loop_body_graph_0
    assert names(loop) == names(root.while_loop_cond_graph_0) == ["zeros", "start", "gain"]
    assert names(loop.true_graph_0) == names(loop.false_graph_0) == ["start", "gain"]
    assert not any(re.match(r"arg\d|[xw]$", node.name) for node in all_nodes(root))
    assert_valid_names(program)
    assert_sound(program, like=before)


KEYS = st.sampled_from(["a", "A", "0", "_0", "a_0", "a.b", "in", "mul", "é", "", "__a", 0])
TREES = st.recursive(
    st.builds(torch.randn, st.just(2)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.dictionaries(KEYS, inner, min_size=1, max_size=2)
    ),
    max_leaves=3,
)
ARGUMENTS = st.sampled_from(
    [
        *("x", "x_0", "x_a", "X", "input", "input_1", "mul", "add_1", "inf", "pytree", "torch"),
        *("b_a", "b_a_1", "b_a_b", "sum", "output", "a.b", "a_b"),
    ]
)
BUFFERS = st.lists(
    st.sampled_from(["a", "A", "a_1", "a_b", "é", "è", "0"]), unique=True, max_size=3
)


def weighted(self, **kwargs):
    leaves = [*pytree.tree_leaves(kwargs), *self.buffers()]
    return sum(leaf * index for index, leaf in enumerate(leaves, 2))


def plain_name(*parts):
    """The name that the manual gives for these parts, or None if it needs to be made valid."""
    name = "_".join(map(str, parts)).lower()
    is_plain = re.fullmatch(r"[a-z]\w*", name, re.ASCII) and name not in ("inf", "pytree", "torch")
    return name if is_plain and not hasattr(builtins, name) else None


@examples(15)
@given(st.dictionaries(ARGUMENTS, TREES, min_size=1, max_size=3), BUFFERS, IN_DEPTH)
@example({"x": [torch.ones(2)], "x_0": torch.zeros(2), "b_a": -torch.ones(2)}, ["a", "A"], True)
def test_any_names_become_valid_and_repeatable(kwargs, buffers, in_depth):
    model = module_of(weighted, **{name: nn.Buffer(torch.randn(2)) for name in buffers})
    program = export(model, (), kwargs)
    ek.name_placeholders_(program)
    assert_valid_names(program)
    renamed = program.example_inputs[1]
    assert all(new == old for new, old in zip(renamed, kwargs, strict=True) if plain_name(old))
    assert_same(program.module()(**renamed), model(**kwargs))

    paths = [path for path, _ in pytree.tree_leaves_with_path(kwargs)]
    wanted = [plain_name("b", name) for name in buffers]
    wanted += [plain_name(*(getattr(k, "key", getattr(k, "idx", "")) for k in p)) for p in paths]
    assert set(wanted) - {None} <= set(names(program))
    for name, wish in zip(names(program), wanted, strict=True):
        assert wish is None or re.fullmatch(rf"{wish}(_\d+)?", name)

    again = scrambled(program)
    ek.name_placeholders_(again)
    ek.name_placeholders_(program)
    assert names(again) == names(program)
    if in_depth:
        assert_sound(again, like=program)


RENAMES = st.lists(st.tuples(st.integers(0, 29), st.integers(0, 199)), min_size=1, max_size=4)


@examples(6)
@given(recipe=recipes(size=(1, 4)), form=FORMS, renames=RENAMES, in_depth=IN_DEPTH)
@on_tour(form="exported", renames=[(0, 41), (1, 2), (2, 1), (-3, 57), (-1, -2)], in_depth=False)
def test_a_placeholder_can_take_the_name_of_any_node(recipe, form, renames, in_depth):
    source = program_of(recipe, form)
    before, program = snapshot(source), ek.copy_program(source)
    nodes = placeholders(program.graph)
    taken = [node.name for node in all_nodes(program.graph_module)]
    by_name = {taken[name % len(taken)]: nodes[node % len(nodes)] for node, name in renames}
    wanted = {node: name for name, node in by_name.items()}
    ek.name_placeholders_(program, {node.name: name for node, name in wanted.items()})
    assert {node: node.name for node in wanted} == wanted
    assert_valid_names(program)
    assert list(ek.named_state(program)) == list(ek.named_state(source))
    assert_same_calls(program.module(), recipe.model(), recipe, sizes=[(3, 5), (2, 4)])
    assert snapshot(source) == before
    if in_depth:
        assert_sound(program, like=source)
    ek.name_placeholders_(program)
    assert names(program) == names(source)
