"""Partitions of whole models, beside those of fx. They are slow, so `make models` runs them."""

import runpy
import zlib
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import exportkit as ek
from exportkit._partition.parts.plan import plan_parts
from exportkit._program.state.lookup import memory_of, state_specs
from tests.partition.support import all_but, calls, linked, op_of
from tests.support import models
from tests.support.generated import TOUR, assert_same_calls
from tests.support.programs import assert_same, assert_sound
from tests.support.sources import assert_as_sound_as

# torch fails to decompose this GPT-2.
FORMS = [form for form in product(models.NAMES, (False, True)) if form != ("gpt2", True)]


def predicates(program):
    """Each op of the graph declined in turn, and some sets of about a fifth of them."""
    names = sorted({op_of(node) for node in calls(program) if node.graph is program.graph})
    yield from ([name] for name in names)
    for seed in range(10):
        yield [name for name in names if zlib.crc32(f"{name}{seed}".encode()) % 5 == 0]


def parts_of_fx(program, supported):
    def is_supported(modules, node):
        bodies = [modules[n.target] for n in node.all_input_nodes if n.op == "get_attr"]
        nodes = (n for body in bodies for n in body.graph.nodes if n.op == "call_function")
        return node.op == "call_function" and supported(node) and all(map(supported, nodes))

    support = create_op_support(is_supported)
    partitioner = CapabilityBasedPartitioner(program.graph_module, support, True)
    return len(partitioner.propose_partitions())


@cache
def exported(name, decompose):
    case = models.build(name)
    return case, exported(name, False)[1].run_decompositions() if decompose else case.export()


@pytest.mark.parametrize(("name", "decompose"), FORMS)
def test_a_model_has_no_more_parts_than_with_fx(name, decompose):
    """It only plans the parts, since making programs for each predicate would take minutes."""
    _, program = exported(name, decompose)
    memory, state = memory_of(program, inputs_may_alias=True), state_specs(program)
    for declined in predicates(program):
        borders, outside = plan_parts(
            program.graph, memory, all_but(*declined), state, state.keys()
        )
        # fx lets a part write to its input. Each such write that we keep outside may cost a part.
        writes = [n for n, why in outside.items() if memory.effects[n].mutates and "shared" in why]
        extra = len(borders.parts) - parts_of_fx(program, all_but(*declined))
        assert extra <= len(writes), declined


@pytest.mark.parametrize(("name", "decompose"), FORMS)
def test_a_partitioned_model_is_sound_and_equals_eager(name, decompose):
    case, program = exported(name, decompose)
    result = ek.partition(program, all_but("add", "batch_norm"))
    inputs = case.inputs(3, 5)
    with torch.no_grad():
        assert_same(linked(result)(**inputs), case.model(**inputs), rtol=1e-4, atol=1e-4)
    assert_sound(result.program, like=program)
    assert_as_sound_as(result.parts[-1], program)


@pytest.mark.parametrize("recipe", TOUR, ids=lambda recipe: recipe.dims)
def test_every_step_of_the_generated_programs(recipe):
    program = recipe.export()
    declined = set(calls(program)[3::7])
    result = ek.partition(program, lambda node: node not in declined)
    assert_same_calls(linked(result), recipe.model(), recipe)


def test_the_example_back_end(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/backend.py"), run_name="__main__")
    assert "culprit" in capsys.readouterr().out
