import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.passes.bodies import INVOKE, SIZE, body_of, calls_in, count_ops, ops_of
from tests.support.programs import assert_same, assert_sound, module_of, reloaded


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(SIZE), nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return x + self.linear(self.norm(x)).relu_() * 0.5


def stack(layers=3):
    return nn.Sequential(*(Layer() for _ in range(layers)))


def exported(model, **options):
    return torch.export.export(model, (torch.randn(4, SIZE),), **options)


def deduplicated(program, model=None):
    """The result of the pass, which is sound and agrees with the model on the example."""
    result = ek.deduplicate_subgraphs(program)
    assert_sound(result, like=program)
    args, kwargs = program.example_inputs
    assert_same(ek.checked_module(result)(*args, **kwargs), (model or program.module())(*args))
    return result


def block(x):
    return ((x.sin() * 2).cos() + 1).tanh().exp()


def test_layers_become_calls_of_one_body():
    model = stack()
    program = exported(model)
    code = program.graph_module.code
    result = deduplicated(program, model)
    assert ops_of(result) == ["invoke_subgraph", "getitem"] * 3
    (body,) = {body_of(call) for call in calls_in(result)}
    assert ops_of(body) == ["layer_norm", "linear", "relu_", "mul", "add"]
    paths = [[path for path, _ in c.meta["nn_module_stack"].values()] for c in calls_in(result)]
    assert paths == [["", "0"], ["", "1"], ["", "2"]]
    assert result.graph_signature == program.graph_signature
    assert result.state_dict["1.linear.weight"] is program.state_dict["1.linear.weight"]
    assert program.graph_module.code == code
    for again in map(ek.deduplicate_subgraphs, (program, result)):
        assert str(again) == str(result)


def test_a_graph_without_repeats_comes_back_equal():
    program = exported(stack(1))
    assert str(deduplicated(program)) == str(program)


def test_a_body_returns_what_any_copy_must():
    def forward(self, x):
        taps = []
        for _ in range(3):
            taps.append(block(x))
            x = taps[-1].erf().neg()
        return x, taps[1]

    result = deduplicated(exported(module_of(forward)))
    assert [len(call.meta["val"]) for call in calls_in(result)] == [2, 2, 2]
    assert [len(call.users) for call in calls_in(result)] == [1, 2, 1]


def test_loaded_and_decomposed_programs():
    program = exported(stack())
    shared = ek.deduplicate_subgraphs(program)
    sources = (reloaded(program), program.run_decompositions(), reloaded(shared))
    for result in map(deduplicated, sources):
        assert len(calls_in(result)) == 3
        assert len({body_of(call) for call in calls_in(result)}) == 1


def test_gradients_flow_through_checked_module():
    model = stack()
    module = ek.checked_module(deduplicated(exported(model)))
    x = torch.randn(4, SIZE)
    gradients = [torch.autograd.grad(f(x).sum(), list(f.parameters())) for f in (module, model)]
    assert_same(*gradients)


def test_size_assertions_stay_where_the_contract_reads_them():
    def forward(self, x):
        for _ in range(3):
            x = block(x)
            torch._check(x.shape[0] % 2 == 0)
            x = x.erf().neg()
        return x

    program = torch.export.export(
        module_of(forward),
        (torch.ones(4, SIZE),),
        dynamic_shapes=[{0: Dim.DYNAMIC}],
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    result = deduplicated(program)
    assert len(calls_in(result)) == 3
    assert ops_of(result).count("_assert_scalar") == ops_of(program).count("_assert_scalar") > 0
    before, after = map(ek.InputContract.from_program, (program, result))
    verdicts = [[c.violations(torch.ones(n, SIZE)) for n in range(8)] for c in (before, after)]
    assert verdicts[0] == verdicts[1]
    assert verdicts[1][5]
    assert not verdicts[1][6]


def test_sizes_read_from_data_are_bound_outside_the_bodies():
    def forward(self, x):
        x = x[x[:, 0] > 0]
        return block(block(block(x))), block(x.nonzero().float()).sum()

    result = deduplicated(exported(module_of(forward)))
    assert len(calls_in(result)) == 3


@pytest.mark.parametrize("context", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_repeats_inside_a_block(context):
    def forward(self, x):
        with context():
            return self.layers(x)

    model = module_of(forward, layers=stack())
    result = deduplicated(exported(model), model)
    (inside,) = result.graph_module.children()
    assert len(calls_in(inside)) == 3


def test_branches_inside_and_around_regions():
    def step(x, other):
        return block(torch.cond(x.sum() > 0, torch.sin, other, (x,)))

    def forward(self, x):
        x = step(step(step(x, torch.cos), torch.cos), torch.erf)
        return torch.cond(x.sum() > 0, lambda t: block(block(t)), torch.neg, (x,))

    program = exported(module_of(forward))
    result = deduplicated(program)
    assert count_ops(result.graph_module) < count_ops(program.graph_module)
    assert sorted(ops_of(ek.inline_subgraphs(result))) == sorted(ops_of(program))


def test_mutated_buffers_are_updated_once_a_call():
    layers = [nn.Sequential(nn.BatchNorm1d(SIZE), Layer()) for _ in range(3)]
    model = nn.Sequential(*layers)
    result = ek.deduplicate_subgraphs(exported(copy.deepcopy(model)))
    assert_sound(result)
    assert len(calls_in(result)) == 3
    module, x = ek.checked_module(result), torch.randn(4, SIZE)
    assert_same(module(x), model(x))
    assert_same(dict(module.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("same", [lambda x: x, lambda x: x.float()], ids=["node", "cast"])
def test_a_call_with_one_tensor_twice_does_not_decide_the_others(same):
    def pair(a, b):
        return block(a.erf() - b.neg())

    def forward(self, x):
        twin, other = same(x), x * 3
        return pair(x, twin), pair(x.abs(), other)

    assert calls_in(deduplicated(exported(module_of(forward))))


def test_different_bodies_have_different_identifiers_across_programs():
    models = [stack(2), module_of(lambda self, x: block(block(x)))]
    results = [deduplicated(exported(model)) for model in models]
    first, second = ({call.args[1] for call in calls_in(result)} for result in results)
    assert len(first) == len(second) == 1
    assert first != second


def test_annotated_regions_match_only_their_likes():
    def forward(self, x):
        for target in ("npu", "npu", "cpu"):
            with torch.fx.traceback.annotate({"target": target}):
                x = block(x)
        return x

    with torch.fx.traceback.preserve_node_meta():
        program = exported(module_of(forward))
    result = deduplicated(program)
    assert [call.meta["custom"]["target"] for call in calls_in(result)] == ["npu", "npu"]
    assert ops_of(result).count("sin") == 1


def test_preserved_signatures_of_layers_survive():
    model = stack()
    program = exported(model, preserve_module_call_signature=("1",))
    result = deduplicated(program)
    assert result.graph.find_nodes(op="call_function", target=INVOKE)
    for variant in (result, ek.inline_subgraphs(result)):
        assert variant.module_call_graph == program.module_call_graph
        x = torch.randn(4, SIZE)
        assert_same(torch.export.unflatten(variant).get_submodule("1")(x), model[1](x))


@pytest.mark.parametrize("name", ["deduplicate_subgraphs", "inline_subgraphs"])
def test_a_module_is_refused(name):
    with pytest.raises(TypeError, match="an ExportedProgram, but got a Sequential"):
        getattr(ek, name)(stack())
