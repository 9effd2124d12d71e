import pytest
import torch
from torch import nn

import exportkit as ek
from exportkit._graph.walk import all_nodes
from tests.passes.bodies import INVOKE, calls_in
from tests.support.programs import assert_same, assert_sound, module_of, reloaded

region = torch.compiler.nested_compile_region
EXAMPLE = (torch.tensor([[0.0, 1, 2], [-1, 0, 3]]),)


def inlined(program, model):
    result = ek.inline_subgraphs(program)
    assert all(node.target is not INVOKE for node in all_nodes(result.graph_module))
    assert_sound(result, like=program)
    assert_same(result.module()(*EXAMPLE), model(*EXAMPLE))
    return result


def layer():
    return nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3), nn.Tanh())


@pytest.mark.parametrize("tied", [False, True])
def test_it_undoes_deduplication(tied):
    model = nn.Sequential(*([layer()] * 3 if tied else [layer() for _ in range(3)]))
    program = torch.export.export(model, EXAMPLE)
    shared = ek.deduplicate_subgraphs(program)
    result = inlined(shared, model)
    assert len(calls_in(shared)) == 3
    assert not list(result.graph_module.children())
    assert result.graph_signature == program.graph_signature
    for new, old in zip(result.graph.nodes, program.graph.nodes, strict=True):
        assert new.target == old.target
        assert new.meta.get("nn_module_stack") == old.meta.get("nn_module_stack")


def test_loaded_and_decomposed_calls():
    model = nn.Sequential(layer(), layer())
    shared = ek.deduplicate_subgraphs(torch.export.export(model, EXAMPLE))
    for program in (reloaded(shared), shared.run_decompositions()):
        assert calls_in(program)
        inlined(program, model)


def test_a_program_without_calls_comes_back_equal():
    model = layer()
    program = torch.export.export(model, EXAMPLE)
    assert str(inlined(program, model)) == str(program)


@region
def _constant(x):
    return x * torch.tensor([1.0, 2, 3])


@region
def _data_dependent(x):
    return x.nonzero().float() + 1


@region
def _mutating(x):
    return x.add_(1) * 2


@region
def _inner(x):
    return x.sin() * 2


@region
def _outer(x):
    return _inner(_inner(x)).cos()


@pytest.mark.long
@pytest.mark.parametrize("function", [_constant, _data_dependent, _mutating, _outer])
def test_regions_that_torch_marked(function):
    model = module_of(lambda self, x: (function(x.clone()), function(x + 1)))
    program = torch.export.export(model, EXAMPLE, strict=True)
    assert len(calls_in(program)) == 2
    result = inlined(program, model)
    bound = [s for node in result.graph.nodes for s in node.meta.get("unbacked_bindings", ())]
    assert len(bound) == len(set(bound))
