import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.passes.freezing import checked, held, ops, passed, with_statistics
from tests.support import models
from tests.support.programs import assert_same, assert_sound, module_of, reloaded

X = torch.linspace(-1, 2, 12).view(4, 3)


def blocks(count):
    block = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(count)]
    return with_statistics(nn.Sequential(*block))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dynamic", "share"),
    [("bert", False, 0.7), ("resnet", True, 0.85)],
)
def test_real_models_shrink_and_agree(name, dynamic, share):
    case = models.build(name, layers=1)
    with_statistics(case.model)
    program = case.export(dynamic=dynamic)
    frozen = ek.freeze(program)
    assert_sound(frozen, like=program)
    assert ops(frozen).total() <= share * ops(program).total()
    assert not {"batch_norm", "dropout"} & set(ops(frozen))
    assert not frozen.state_dict
    module = ek.checked_module(frozen)
    for sizes in [(3, 5), (1, 1)] if dynamic else [(2, 7)]:
        inputs = case.inputs(*sizes)
        assert_same(module(**inputs), case.model(**inputs), rtol=1e-4, atol=1e-4)


def test_state_that_is_written_through_a_view_stays_state():
    def forward(self, x):
        self.cache[0].add_(x[0])
        return x * self.cache.sum() + self.fixed.exp() * self.scale

    state = {name: nn.Buffer(torch.randn(2, 3)[0].repeat(4, 1)) for name in ("cache", "fixed")}
    model = module_of(forward, scale=nn.Parameter(torch.randn(3)), **state)
    frozen = passed(ek.freeze, model, X)
    assert list(frozen.state_dict) == ["cache"]
    assert not {"fixed", "scale"} & set(frozen.constants)


def test_state_that_is_written_under_another_name_stays_state_and_tied():
    def forward(self, x):
        self.whole.add_(1)
        return x + self.part * 10

    def build():
        whole = torch.zeros(6)
        return module_of(forward, whole=nn.Buffer(whole), part=nn.Buffer(whole[3:]))

    frozen = checked(ek.freeze, torch.export.export(build(), (X,)), build(), [(X,)], sound=False)
    assert list(frozen.state_dict) == ["whole", "part"]
    frozen.validate()  # torch cannot decompose state that is mutated under one of two names.


def test_a_program_in_training_mode_keeps_its_behaviour():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    reference = copy.deepcopy(model)
    frozen = checked(ek.freeze, torch.export.export(model, (X,)), reference, [(X,)])
    assert_same(frozen.state_dict["1.running_var"], reference[1].running_var)
    assert frozen.state_dict["1.num_batches_tracked"] == 3


@pytest.mark.parametrize("decompose", [False, True])
def test_effects_happen_as_often_as_before(decompose, capfd):
    def forward(self, x):
        for _ in range(2):
            torch.ops.aten._print("called")
        return x + 1

    frozen = passed(ek.freeze, module_of(forward), X, decompose=decompose)
    capfd.readouterr()
    frozen.module()(X)
    assert capfd.readouterr().out.split() == ["called"] * 2


def test_a_loaded_program_keeps_its_contract_and_can_be_split_and_frozen_again():
    model = blocks(2)
    program = reloaded(ek.export(model, (X,), dynamic_shapes=[{0: Dim("rows", max=9)}]))
    frozen = checked(ek.freeze, program, model, [(X,), (X[:1],)])
    contracts = [ek.InputContract.from_program(p) for p in (frozen, program)]
    assert contracts[0].to_json() == contracts[1].to_json()
    assert list(contracts[0].dims) == ["rows"]
    before = {node.name: node.meta for node in program.graph.nodes}
    for node in frozen.graph.nodes:
        if node.op == "call_function":
            for key in ("nn_module_stack", "stack_trace"):
                assert node.meta[key] == before[node.name][key]
    first, second = map(ek.freeze, ek.split_program(frozen, ["1"]))
    assert_sound(second)
    assert list(second.constants) == ["1.0.weight", "1.0.bias"]
    assert_same(second.module()(*first.module()(X)), model(X))


def test_a_shared_body_is_folded_with_the_weights_of_each_call():
    model = blocks(6)
    program = ek.deduplicate_subgraphs(torch.export.export(model, (X,)))
    frozen = checked(ek.freeze, program, model, [(X,)])
    assert ops(frozen)["invoke_subgraph"] == ops(program)["invoke_subgraph"] > 1
    assert "batch_norm" not in ops(frozen)
    assert set(held(frozen)) == {f"{i}.0.{name}" for i in range(6) for name in ("weight", "bias")}


def test_the_original_can_let_go_of_its_weights():
    model = blocks(1)
    expected, weight = model(X).detach(), weakref.ref(model[0][0].weight.untyped_storage())
    program = torch.export.export(model, (X,))
    del model
    frozen = ek.freeze(program, release_weights=True)
    gc.collect()
    assert weight() is None
    for use in (torch.export.ExportedProgram.module, reloaded, ek.freeze):
        with pytest.raises(Exception, match="release_weights=True"):
            use(program)
    assert_sound(frozen)
    assert_same(frozen.module()(X), expected)


def test_relu_moves_after_max_pooling_unless_something_sees_the_difference():
    def forward(self, x):
        pool, seen = nn.functional.max_pool1d, x.cos()
        indices = pool(x.tan().relu(), 2, return_indices=True)[1]
        return pool(x.sin().relu_(), 2), pool(seen.relu_(), 2), seen, indices

    frozen = passed(ek.freeze, module_of(forward), X)
    relus = [node for node in frozen.graph.nodes if "relu" in node.name]
    assert [tuple(node.meta["val"].shape) for node in relus] == [(4, 3), (4, 1), (4, 3)]
