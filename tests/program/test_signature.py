import operator

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.export.graph_signature import ConstantArgument, SymIntArgument

import exportkit as ek
from exportkit._graph.walk import graph_modules, outputs, placeholders
from tests.program.snapshots import snapshot
from tests.support.programs import assert_same, assert_sound, module_of

aten = torch.ops.aten


def forward(self, x, y):
    self.total.add_(x.sum())
    y.mul_(2)
    return x * self.gain, y + 1


@pytest.fixture(scope="module")
def original():
    model = module_of(forward, gain=nn.Parameter(torch.ones(1)), total=nn.Buffer(torch.zeros(())))
    shapes = [{0: Dim("n")}, None]
    return export(model, (torch.ones(3), torch.ones(2)), dynamic_shapes=shapes).run_decompositions()


@pytest.fixture
def program(original):
    program = ek.copy_program(original)
    ek.set_state_(program, "total", torch.zeros(()))
    return program


def call(program, function, *args):
    with program.graph.inserting_before(program.graph.output_node()):
        return program.graph.call_function(function, args)


def set_output_(program, index, result):
    results = outputs(program.graph)
    results[index] = result
    program.graph.output_node().args = (tuple(results),)


def test_an_untouched_program_stays_the_same(program):
    before = snapshot(program)
    ek.sync_signature_(program)
    assert snapshot(program) == before


def test_replaced_results_and_updates_are_followed(program, original):
    for index, result in enumerate(outputs(program.graph)):
        set_output_(program, index, call(program, aten.neg.default, result))
    ek.sync_signature_(program)
    assert_sound(program, like=original)
    y = torch.ones(2)
    assert_same(program.module()(torch.ones(4), y), (-torch.ones(4), torch.full((2,), -3.0)))
    assert (y.tolist(), program.state_dict["total"].item()) == ([-2, -2], -4)


def test_results_may_become_sizes_and_literals(program):
    set_output_(program, -2, call(program, aten.sym_size.int, placeholders(program.graph)[2], 0))
    set_output_(program, -1, None)
    ek.sync_signature_(program)
    kinds = [type(spec.arg) for spec in program.graph_signature.output_specs[-2:]]
    assert kinds == [SymIntArgument, ConstantArgument]
    assert_sound(program)
    assert program.module()(torch.ones(5), torch.ones(2)) == (5, None)


def test_a_new_size_that_depends_on_data_gets_a_range(program):
    set_output_(program, -1, call(program, aten.nonzero.default, placeholders(program.graph)[2]))
    ek.sync_signature_(program)
    assert outputs(program.graph)[-1].meta["val"].shape[0].node.expr in program.range_constraints
    assert_sound(program)


def test_a_renamed_input_is_still_the_one_that_is_mutated(program, original):
    placeholders(program.graph)[-1].name = "other"
    ek.sync_signature_(program)
    assert list(program.graph_signature.user_inputs_to_mutate.values()) == ["other"]
    assert_sound(program, like=original)


def test_erased_state_is_dropped(program, original):
    gain, _, x, _ = placeholders(program.graph)
    gain.replace_all_uses_with(x)
    program.graph.erase_node(gain)
    ek.sync_signature_(program)
    assert list(program.state_dict) == ["total"]
    assert_sound(program, like=original)


def test_unused_subgraphs_are_dropped():
    model = module_of(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    program = export(model, (torch.ones(2),))
    set_output_(program, 0, call(program, aten.neg.default, *placeholders(program.graph)))
    program.graph.eliminate_dead_code()
    ek.sync_signature_(program)
    assert graph_modules(program.graph_module) == [program.graph_module]
    assert_sound(program)


def add_output_(program, x, y):
    program.graph.output_node().args = ((*outputs(program.graph), call(program, aten.neg, x)),)


def add_input_(program, x, y):
    with program.graph.inserting_after(y):
        program.graph.placeholder("z")


def swap_inputs_(program, x, y):
    x.prepend(y)


def multiply_misfits_(program, x, y):
    call(program, aten.mm.default, call(program, aten.neg.default, x), y)


def return_a_list_(program, x, y):
    set_output_(program, -1, call(program, aten.unbind.int, y))


def call_python_(program, x, y):
    call(program, operator.getitem, call(program, torch.unbind, y), 0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (add_output_, "5 outputs, but the signature has 4"),
        (add_input_, "'z' is not in the signature"),
        (swap_inputs_, "in that order"),
        (multiply_misfits_, "'mm_default' cannot be run"),
        (return_a_list_, "operator.getitem"),
        (call_python_, "not valid"),
    ],
)
def test_an_edit_that_cannot_be_followed_is_refused(program, edit, message):
    edit(program, *placeholders(program.graph)[2:])
    before = snapshot(program)
    with pytest.raises(ek.GraphError, match=message):
        ek.sync_signature_(program)
    assert snapshot(program) == before


def test_an_update_that_does_not_fit_its_buffer_is_refused():
    model = module_of(lambda self, x: x * self.n.add_(1), n=torch.nn.Buffer(torch.zeros(3)))
    program = torch.export.export(model, (torch.ones(2, 3),)).run_decompositions({})
    output = program.graph.output_node()
    _, product = output.args[0]
    output.args = ((product, product),)
    with pytest.raises(ek.GraphError, match=r"would write f32\[2, 3\] to 'n', which is f32\[3\]"):
        ek.sync_signature_(program)
