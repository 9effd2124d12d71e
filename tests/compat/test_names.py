import copy
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._export import utils
from torch.export import graph_signature as specs
from torch.fx import Graph, GraphModule
from torch.jit._script import script
from torch.jit._trace import trace
from torch.utils import _pytree as pytree

from exportkit import compat
from tests.compat.support import both, outcome
from tests.support.programs import module_of
from tests.support.properties import examples

NAMES = st.sampled_from(["x", "x_1", "x_2", "x_01", "x_1_1", "x_1b", "X", "mul", "mul_1", "p_w"])


@examples(200)
@given(st.lists(st.tuples(NAMES, st.booleans())))
def test_renaming_without_collisions(wishes):
    def names(helpers):
        tables = {}, defaultdict(int), set()
        rename = helpers._rename_without_collisions
        return [rename(*tables, str(i), *wish) for i, wish in enumerate(wishes)], tables[0]

    assert names(compat) == names(utils)


def traced(kwargs, targets):
    """A graph and a signature as a tracer leaves them. The first input is mutated."""
    kinds = specs.InputKind
    inputs = [(kinds.TOKEN, None)] * 2 + [(kinds.PARAMETER, target) for target in targets]
    inputs += [(kinds.CUSTOM_OBJ, f"arg{len(inputs)}_1"), (kinds.CUSTOM_OBJ, "a.queue")]
    inputs += [(kinds.USER_INPUT, None)] * len(pytree.tree_leaves(kwargs))
    graph = Graph()
    nodes = [graph.placeholder(f"arg{index}_1") for index in range(len(inputs))]
    results = [graph.call_function(torch.mul, (node, 2)) for node in nodes[-2:]]
    graph.output((*results, nodes[-1]))
    for node, (kind, _) in zip(nodes, inputs, strict=True):
        node.meta["val"] = (
            specs.CustomObjArgument(node.name, "C") if kind is kinds.CUSTOM_OBJ else 0
        )
    argument, output = specs.TensorArgument, specs.OutputKind
    signature = specs.ExportGraphSignature(
        [specs.InputSpec(k, argument(n.name), t) for n, (k, t) in zip(nodes, inputs, strict=True)],
        [specs.OutputSpec(output.USER_INPUT_MUTATION, argument(results[0].name), nodes[-1].name)]
        + [
            specs.OutputSpec(output.USER_OUTPUT, argument(n.name), None)
            for n in (results[1], nodes[-1])
        ],
    )
    constants = {target: "object" for kind, target in inputs if kind is kinds.CUSTOM_OBJ}
    return GraphModule({}, graph), signature, constants


KEYS = NAMES | st.sampled_from(["input", "a.b", "token", "obj_a_queue"])
TREES = st.recursive(
    st.just(0),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(KEYS, inner, min_size=1),
    max_leaves=3,
)
TARGETS = st.lists(
    st.sampled_from(["w", "W", "a.b", "a_b", "self_w", "L__self___w.0"]), unique=True
)
ANY_KEYWORDS = module_of(lambda self, **kwargs: None)


@examples(60)
@given(st.dictionaries(KEYS, TREES, min_size=1, max_size=3), TARGETS)
def test_the_naming_pass_gives_torchs_names(kwargs, targets):
    def named(helpers):
        module, signature, constants = traced(kwargs, targets)
        helpers.placeholder_naming_pass(module, signature, ANY_KEYWORDS, (), kwargs, {}, constants)
        return module.code, signature, constants, [n.meta.get("val") for n in module.graph.nodes]

    assert named(compat) == named(utils)


def test_a_naming_pass_that_fails_changes_nothing():
    module, signature, constants = traced({"x": 0, "y": 0}, ["w"])
    before = str(module.graph), copy.deepcopy(signature)
    with pytest.raises(AssertionError, match="account for 'arg6_1'"):
        compat.placeholder_naming_pass(module, signature, ANY_KEYWORDS, (), {"x": 0}, {}, constants)
    assert (str(module.graph), signature) == before


@both
def test_custom_tags_that_disagree(helpers):
    source = torch.fx.symbolic_trace(lambda x: x)
    next(iter(source.graph.nodes)).meta["custom"] = {"bits": 4}
    module, signature, constants = traced({"x": 0}, [])
    module.graph.find_nodes(op="placeholder")[-1].meta["custom"] = {"bits": 8}
    with pytest.raises(AssertionError, match="bits"):
        helpers.placeholder_naming_pass(module, signature, source, (0,), {}, {}, constants)


class Scaled(torch.nn.Module):
    def forward(self, input, other, factor: int = 2):
        return input + other * factor


X = torch.ones(1)
MODULES = [
    Scaled(),
    module_of(lambda self, a, /, *rest, input=0, **options: None),
    script(Scaled()),
    trace(Scaled(), (X, X)),
    trace(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU()), (X,)),
]


@examples(100)
@given(
    st.sampled_from(MODULES),
    st.integers(0, 4),
    st.lists(st.sampled_from(["factor", "other", "z"]), unique=True),
)
def test_binding(module, count, keywords):
    def bound(helpers):
        call = tuple(range(count)), dict.fromkeys(keywords)
        return list(helpers._bind_signature_to_inputs(module, *call).items())

    assert outcome(bound, compat) == outcome(bound, utils)


@pytest.mark.parametrize("module", MODULES[2:], ids=["scripted", "traced", "traced sequence"])
def test_the_signature_of_a_torchscript_module(module):
    ours = compat._get_torch_jit_trace_forward_signature(module)
    assert ours == utils._get_torch_jit_trace_forward_signature(module)
