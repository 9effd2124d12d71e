"""`add_outputs` returns each value as its node made it, and changes nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.support.generated import observe, recipes
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import FORMS, assert_as_sound_as, program_of

X = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, 0.5]])


class Snapshots(fx.Interpreter):
    """Copies each value as soon as it is made."""

    def run_node(self, node):
        value = super().run_node(node)
        self.values[node.name] = pytree.tree_map_only(torch.Tensor, torch.clone, value)
        return value


@examples(2)
@given(recipes(), FORMS, st.data())
def test_generated_programs(recipe, form, data):
    program, twin = program_of(recipe, form), program_of(recipe, form)
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    names = [node.name for node in calls if torch.is_tensor(node.meta.get("val"))]
    chosen = data.draw(st.lists(st.sampled_from([*names, "x"]), min_size=1, unique=True))
    tapped = ek.add_outputs(program, chosen)
    assert_as_sound_as(tapped, program)

    (result, values), *effects = observe(tapped.module(), recipe.inputs(3, 5))
    assert_same((result, *effects), observe(twin.module(), recipe.inputs(3, 5)))
    state = [each.value for each in ek.named_state(program).values()]
    snapshots = Snapshots(program.graph_module)
    snapshots.values = {}
    observe(lambda *inputs: snapshots.run(*state, *inputs), recipe.inputs(3, 5))
    assert_same(values, {name: snapshots.values[name] for name in chosen})


def test_inputs_weights_sizes_and_several_results():
    def forward(self, x, *, shift):
        x.add_(shift)
        return {"top": x.max(1).values.mul_(self.gain) + x.shape[0]}

    model = module_of(forward, gain=nn.Parameter(torch.tensor(2.0), requires_grad=False))
    shapes = {"x": {0: torch.export.Dim("rows", max=9)}, "shift": None}
    program = torch.export.export(model, (X.clone(),), {"shift": 1}, dynamic_shapes=shapes)
    (size,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    before = str(program)
    tapped = ek.add_outputs(program, ["x", "p_gain", size, "max_1", "x"])
    assert_sound(tapped)
    assert str(program) == before
    assert ek.InputContract.from_program(tapped).dims == ek.InputContract.from_program(program).dims
    values = {"x": X, "p_gain": model.gain.data, size.name: 2, "max_1": tuple((X + 1).max(1))}
    assert_same(reloaded(tapped).module()(X.clone(), shift=1), (model(X.clone(), shift=1), values))


def test_the_update_of_a_buffer_is_not_changed_by_the_next_call():
    model = module_of(lambda self, x: x * self.calls.add_(1), calls=nn.Buffer(torch.zeros(())))
    program = torch.export.export(model, (X,)).run_decompositions({})
    module = ek.add_outputs(program, ["add"]).module()
    values = [module(X)[1]["add"] for _ in range(2)]
    assert [value.item() for value in values] == [1, 2]


def test_a_condition_is_refused_because_it_could_not_be_saved():
    program = torch.export.export(module_of(lambda self, x: x[x > 0]), (X,))
    with pytest.raises(ek.GraphError, match="'ge' is a condition"):
        ek.add_outputs(program, ["ge"])


def test_no_nodes():
    program = torch.export.export(nn.ReLU(), (X,))
    assert_same(ek.add_outputs(program, []).module()(X), (X.relu(), {}))


def test_refusals():
    model = module_of(lambda self, x: torch.vmap(torch.sin)(x).to(torch.float64))
    program = torch.export.export(model, (X,))
    for nodes, message in [
        (["sine"], "no node named 'sine'; did you mean sin"),
        (["sin"], "'sin' cannot be returned"),
        (["output"], "'output' cannot be returned"),
        (ek.copy_program(program).graph.nodes, "not in this program's top-level graph"),
    ]:
        with pytest.raises(ek.GraphError, match=message):
            ek.add_outputs(program, nodes)
    with pytest.raises(TypeError, match=r"such as \['to'\]"):
        ek.add_outputs(program, "to")
