"""Both passes on transformers models. One has dynamic shapes, which are slow to trace."""

from collections import Counter

import pytest
import torch

import exportkit as ek
from tests.passes.bodies import calls_in, count_ops, ops_of
from tests.support import models
from tests.support.programs import assert_same, assert_sound

LAYERS = {
    "bert": ["encoder.layer.{}"],
    "gpt2": ["h.{}"],
    "llama": ["layers.{}"],
    "t5": ["encoder.block.{}", "decoder.block.{}"],
    "whisper": ["encoder.layers.{}", "decoder.layers.{}"],
    "vit": ["layers.{}"],
    "resnet": ["encoder.stages.0.layers.{}"],
}


def paths_of(node):
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


@pytest.mark.long
@pytest.mark.parametrize("name", models.CASES)
def test_each_layer_is_one_call(name):
    case = models.build(name, layers=2)
    inputs = case.inputs(3, 5) if name == "llama" else case.inputs(2, 7)
    program = case.export(dynamic=name == "llama", export=ek.export)
    result = ek.deduplicate_subgraphs(program)
    calls = {paths_of(call)[-1]: call.args[0].target for call in calls_in(result)}
    sizes = Counter(path for node in program.graph.nodes for path in paths_of(node))
    ideal = count_ops(program.graph_module)
    for layer in LAYERS[name]:
        assert calls[layer.format(0)] == calls[layer.format(1)]
        ideal += 2 * 2 - sizes[layer.format(1)]
    assert count_ops(result.graph_module) <= ideal + 2

    flat = ek.inline_subgraphs(result)
    assert sorted(ops_of(flat)) == sorted(ops_of(program))
    with torch.no_grad():
        for variant in (result, flat):
            assert_same(ek.checked_module(variant)(**inputs), case.model(**inputs))
    assert_sound(result, like=program)

    for node in program.graph.nodes:
        node.meta.pop("nn_module_stack", None)
    nameless = ek.deduplicate_subgraphs(program)
    assert count_ops(nameless.graph_module) == count_ops(result.graph_module)
