import sys
import weakref

import pytest
import torch
from torch import nn
from torch.export import export
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

import exportkit as ek
from exportkit._graph.walk import placeholders
from exportkit._program.state.lookup import memory_of
from tests.support.programs import module_of, reloaded

aten = torch.ops.aten


def forward(self, x):
    self.steps.view(-1).add_(1)
    with torch.no_grad():
        self.cache.copy_(x)
    return self.head(self.body(x)) * self.table * self.scale + self.steps + self.cache


@pytest.fixture(scope="module")
def original():
    model = module_of(forward, body=nn.Linear(2, 2), head=nn.Linear(2, 2), table=torch.ones(2))
    model.head.weight = model.body.weight
    model.steps = nn.Buffer(torch.zeros(1))
    model.scale = nn.Buffer(torch.ones(2), persistent=False)
    model.cache = nn.Buffer(torch.zeros(2), persistent=False)
    return export(model, (torch.ones(2),))


@pytest.fixture
def program(original):
    """A copy in which every placeholder has been looked up once."""
    program = ek.copy_program(original)
    for node in placeholders(program.graph):
        ek.find_state(program, node)
    return program


def node_of(program, name):
    specs = zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True)
    return next(node for node, spec in specs if spec.target == name)


def is_mutated(program, name):
    return ek.find_state(program, node_of(program, name)).mutated


def write_(program, name):
    with program.graph.inserting_before(program.graph.output_node()):
        view = program.graph.call_function(aten.view.default, (node_of(program, name), [-1]))
        return program.graph.call_function(aten.zero_.default, (view,))


@pytest.mark.parametrize(
    "prepare",
    [lambda program: program, reloaded, lambda program: program.run_decompositions()],
    ids=["in place", "loaded", "functionalized"],
)
def test_every_kind_of_state(original, prepare):
    program = prepare(original)
    states = ek.named_state(program)
    assert sorted(map(str, states.values())) == [
        "buffer cache: f32[2], mutated, not persistent",
        "buffer scale: f32[2], not persistent",
        "buffer steps: f32[1], mutated",
        "constant table: f32[2]",
        "parameter body.bias: f32[2]",
        "parameter body.weight: f32[2, 2]",
        "parameter head.bias: f32[2]",
        "parameter head.weight: f32[2, 2]",
    ]
    assert states["body.weight"].value.data_ptr() == states["head.weight"].value.data_ptr()
    memory = memory_of(program)
    for name, state in states.items():
        assert state.value is {**program.state_dict, **program.constants}[name]
        assert str(ek.find_state(program, state.node)) == str(state)
        assert memory.is_written(state.node) == state.mutated
    others = [node for node in program.graph.nodes if ek.find_state(program, node) is None]
    assert len(others) == len(program.graph.nodes) - len(states)


def test_a_node_of_another_program_is_refused(original, program):
    with pytest.raises(ek.GraphError, match=r"'b_steps' is not in this program"):
        ek.find_state(program, node_of(original, "steps"))


def test_an_erased_node_is_refused(program):
    node = ek.add_state_(program, "extra", torch.ones(1))
    ek.remove_state_(program, "extra")
    with pytest.raises(ek.GraphError, match="erased"):
        ek.find_state(program, node)


def test_a_name_is_not_a_node(program):
    with pytest.raises(TypeError, match="use named_state"):
        ek.find_state(program, "steps")


def test_a_placeholder_that_the_signature_lacks_is_refused(program):
    with program.graph.inserting_before(None):
        node = program.graph.placeholder("extra")
    with pytest.raises(ek.GraphError, match="sync_signature_"):
        ek.find_state(program, node)


def test_lookup_sees_a_new_value_name_and_kind(program):
    node = node_of(program, "table")
    spec = program.graph_signature.input_specs[placeholders(program.graph).index(node)]
    value = program.constants["table"] = torch.zeros(2)
    assert ek.find_state(program, node).value is value
    spec.target, spec.kind, spec.persistent = "other", type(spec.kind).BUFFER, True
    program.state_dict["other"] = program.constants.pop("table")
    state = ek.find_state(program, node)
    assert (state.name, state.kind, state.persistent) == ("other", "buffer", True)


def test_lookup_sees_reordered_placeholders(program):
    first, second, *_ = placeholders(program.graph)
    specs = program.graph_signature.input_specs
    first.prepend(second)
    specs[:2] = specs[1::-1]
    assert ek.find_state(program, first).name == "body.weight"
    assert ek.find_state(program, second).name == "body.bias"


def test_lookup_sees_a_write_come_and_go_through_a_tie(program):
    write = write_(program, "body.weight")
    assert is_mutated(program, "head.weight")
    assert not is_mutated(program, "head.bias")
    program.graph.erase_node(write)
    assert not is_mutated(program, "head.weight")


def test_lookup_sees_an_edit_inside_a_body(program):
    (body,) = program.graph_module.children()
    (copy,) = body.graph.find_nodes(op="call_function", target=aten.copy_.default)
    copy.target = aten.copy.default
    assert not is_mutated(program, "cache")


def test_lookup_sees_a_mutation_output_come_move_and_go(program):
    specs = program.graph_signature.output_specs
    specs.insert(0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument("x"), "scale"))
    assert is_mutated(program, "scale")
    specs[0].kind, specs[0].target = OutputKind.PARAMETER_MUTATION, "head.bias"
    assert is_mutated(program, "head.bias")
    assert not is_mutated(program, "scale")
    del specs[0]
    assert not is_mutated(program, "head.bias")


def test_lookup_sees_a_tie_to_mutated_state_come_and_go(program):
    program.constants["cache"] = program.constants["table"]
    assert is_mutated(program, "table")
    program.constants["cache"] = torch.zeros(2)
    assert not is_mutated(program, "table")


def test_lookup_sees_a_write_to_a_name_that_was_just_tied(program):
    ek.set_state_(program, "scale", program.constants["table"])
    write_(program, "scale")
    assert is_mutated(program, "table")


@pytest.mark.parametrize(
    "tie",
    [
        lambda held: held.update(scale=held["table"]),
        lambda held: held.update(scale=held["table"].detach()),
        lambda held: setattr(held["scale"], "data", held["table"]),
    ],
    ids=["the same tensor", "another tensor", "in place"],
)
def test_lookup_sees_a_write_to_a_name_that_was_tied_by_hand(program, tie):
    program.constants.update(scale=torch.ones(2), table=torch.ones(2))
    assert not is_mutated(program, "table")
    tie(program.constants)
    write_(program, "scale")
    assert is_mutated(program, "table")


def test_a_lookup_keeps_no_weight_alive(program):
    program.constants["cache"] = torch.zeros(2)
    assert is_mutated(program, "cache")
    reference = weakref.ref(program.constants.pop("cache"))
    assert reference() is None


def plain(self, x):
    for weight in self.weights:
        x = x * weight
    return x


def without_grad(self, x):
    with torch.no_grad():
        return plain(self, x)


def in_a_loop(self, x):
    return torch._higher_order_ops.map(lambda row: plain(self, row), x)


def lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("forward", [plain, without_grad, in_a_loop])
def test_a_lookup_runs_one_more_line_for_each_other_weight(forward):
    def cost(count):
        weights = nn.ParameterList(torch.ones(2) for _ in range(count))
        program = export(module_of(forward, weights=weights), (torch.ones(2, 2),))
        node = ek.named_state(program)["weights.1"].node
        ek.find_state(program, node)  # The first lookup finds where each name is.
        return lines_run(lambda: ek.find_state(program, node))

    assert cost(12) <= cost(3) + 9  # That line looks for a tie. The graph is not walked.


def test_a_tie_made_through_data_after_a_lookup_is_seen():
    buffers = {name: nn.Buffer(torch.zeros(2)) for name in ("written", "read")}
    program = export(module_of(lambda self: self.written.add_(1) + self.read, **buffers), ())
    node = ek.named_state(program)["read"].node
    assert not ek.find_state(program, node).mutated
    program.state_dict["read"].data = program.state_dict["written"].data
    assert ek.find_state(program, node).mutated


@pytest.mark.parametrize("in_block", [False, True])
def test_a_weight_that_is_only_broadcast_with_a_written_tensor_stays_shared(in_block):
    def forward(self, x):
        with torch.set_grad_enabled(not in_block):
            return nn.functional.mse_loss((x * 2).relu_(), self.target)

    model = module_of(forward, target=nn.Buffer(torch.ones(3)))
    program = export(model, (torch.ones(3),))
    assert not is_mutated(program, "target")
    assert not ek.named_state(program)["target"].mutated
    module = ek.checked_module(program)
    model.target.zero_()
    assert module(torch.ones(3)) == model(torch.ones(3)) == 4
