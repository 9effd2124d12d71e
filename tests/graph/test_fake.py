import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim, export
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import exportkit as ek
from exportkit._graph.walk import placeholders
from tests.support.programs import module_of, reloaded

MODES = [FakeTensorMode(shape_env=ShapeEnv()) for _ in range(2)]
TENSORS = [mode.from_tensor(torch.ones(2), static_shapes=True) for mode in MODES]
NESTS = [lambda value: value, lambda value: (1, [value]), lambda value: {"key": value}]


def chain(metas, **children):
    graph = Graph()
    for index, meta in enumerate(metas):
        graph.placeholder(f"n{index}").meta = meta
    for name in children:
        graph.create_node("get_attr", name)
    graph.output(())
    return GraphModule(children, graph)


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["live", "loaded"])
def test_the_graphs_own_mode_whatever_mode_is_active(prepare):
    model = module_of(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    program = prepare(export(model, (torch.ones(3),), dynamic_shapes=[{0: Dim("n")}]))
    value = placeholders(program.graph)[0].meta["val"]
    with FakeTensorMode():
        mode = ek.detect_fake_mode(program)
    assert mode is value.fake_mode is ek.detect_fake_mode(program.graph_module.true_graph_0)
    assert ek.detect_shape_env(program) is value.shape[0].node.shape_env


def test_a_graph_of_symbolic_scalars():
    program = export(module_of(lambda self, n: n + 1), (4,), dynamic_shapes=[Dim.DYNAMIC])
    size = placeholders(program.graph)[0].meta["val"]
    mode = ek.detect_fake_mode(program)
    assert mode is ek.detect_fake_mode(program)
    assert mode.shape_env is ek.detect_shape_env(program) is size.node.shape_env


def test_a_mode_without_an_environment():
    mode = FakeTensorMode()
    module = chain([{"val": mode.from_tensor(torch.ones(2))}])
    assert (ek.detect_fake_mode(module), ek.detect_shape_env(module)) == (mode, None)


def test_mixed_modes_name_two_nodes():
    module = chain([{"val": TENSORS[0]}], body=chain([{}, {"val": TENSORS[1]}]))
    with pytest.raises(ek.GraphError, match=r"'n0' and 'n1' \(in body\) hold"):
        ek.detect_fake_mode(module)


def test_a_size_from_another_environment_is_a_mix():
    module = chain([{"val": TENSORS[0]}, {"val": ShapeEnv().create_unbacked_symint()}])
    for detect in (ek.detect_fake_mode, ek.detect_shape_env):
        with pytest.raises(ek.GraphError, match=r"'n0' and 'n1'.*shape environments"):
            detect(module)


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="got a ReLU"):
        ek.detect_fake_mode(torch.nn.ReLU())


PLACEMENTS = st.tuples(
    st.sampled_from([None, 0, 1]),
    st.sampled_from(["val", "example_value"]),
    st.sampled_from(NESTS),
)


@given(st.lists(st.lists(PLACEMENTS, max_size=2), min_size=1, max_size=3))
def test_a_mode_is_found_wherever_its_value_is(levels):
    children = {}
    for level in levels:
        metas = [{k: nest(torch.ones(1) if i is None else TENSORS[i])} for i, k, nest in level]
        children = {"body": chain(metas, **children)}
    modes = {MODES[i] for level in levels for i, _, _ in level if i is not None}
    if len(modes) > 1:
        with pytest.raises(ek.GraphError, match="different fake modes"):
            ek.detect_fake_mode(children["body"])
    else:
        mode = next(iter(modes), None)
        assert ek.detect_fake_mode(children["body"]) is mode
        assert ek.detect_shape_env(children["body"]) is (mode and mode.shape_env)
