"""Holding a pass's result to the model that it came from."""

import copy
from collections import Counter
from functools import partial
from itertools import combinations

import torch
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit._graph.walk import all_nodes
from tests.support.generated import observe
from tests.support.programs import assert_same, assert_sound

PASSES = {
    "prune": ek.prune,
    "subexpressions": ek.eliminate_common_subexpressions,
    "constants": ek.fold_constants,
    "batch norm": ek.fold_batch_norm,
    "freeze": ek.freeze,
    "channels-last": partial(ek.freeze, channels_last=True),
    "deduplicate": ek.deduplicate_subgraphs,
    "inline": ek.inline_subgraphs,
}


def ops(program):
    """How often each op is called, by its name without overload, in subgraphs too."""
    calls = [node for node in all_nodes(program.graph_module) if node.op == "call_function"]
    return Counter(node.target.__name__.partition(".")[0] for node in calls)


def held(program):
    return {**program.state_dict, **program.constants}


def passed(apply, model, *args, decompose=False, dynamic_shapes=None, others=(), sound=True):
    """Export the model, apply a pass, and check its result against eager on `args` and `others`."""
    reference = copy.deepcopy(model)
    program = torch.export.export(model, _cloned(args), dynamic_shapes=dynamic_shapes)
    if decompose:
        program = program.run_decompositions()
    return checked(apply, program, reference, [args, *others], sound=sound)


def checked(apply, program, reference, calls, *, sound=True):
    """The pass's result, which acts as `reference` does three times over and leaves `program`."""
    text, state = str(program.graph), copy.deepcopy(held(program))
    result = apply(program)
    if sound:
        assert_sound(result, like=program)
    module = result.module()
    for seed, args in enumerate(calls * 3):
        _assert_same_call(_call(module, args, seed), _call(reference, args, seed))
    assert str(program.graph) == text
    assert_same(held(program), state, rtol=0, atol=0)
    return result


def _cloned(args):
    return pytree.tree_map_only(torch.Tensor, torch.clone, args)


def _call(module, args, seed):
    call = observe(module, _cloned(args), seed)
    return call, *layouts_and_sharing(call, module)


def _assert_same_call(actual, expected):
    assert_same(actual[0], expected[0], rtol=1e-4, atol=1e-4)
    assert actual[1] == expected[1]
    assert actual[2] <= expected[2]


def layouts_and_sharing(call, module):
    """The strides of the tensors that a call shows, and which of them share memory."""
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    state = [*module.parameters(), *module.buffers()]
    state += [v for m in module.modules() for v in vars(m).values() if isinstance(v, torch.Tensor)]
    return list(map(_steps, tensors)), _sharing(tensors, state)


def _steps(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _sharing(tensors, state):
    """The pairs of tensors that share memory, and the tensors that share it with a weight."""
    places = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    weights = {tensor.untyped_storage().data_ptr() for tensor in state}
    pairs = {(i, j) for (i, a), (j, b) in combinations(enumerate(places), 2) if a == b != 0}
    return pairs | {i for i, place in enumerate(places) if place in weights}


def with_statistics(model):
    """The model in eval mode, with batch norms that are far from doing nothing."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                if tensor is not None:
                    tensor.detach().uniform_(0.5, 1.5)
    return model.eval()
