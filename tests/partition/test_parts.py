"""What goes into a part, what it takes and returns, and running compiled parts in its place."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.partition.support import all_but, compiled, linked, ops_by_part
from tests.support.programs import assert_same, assert_sound, module_of, reloaded

X = torch.linspace(-1, 1, 12).view(4, 3)
ROWS = [{0: Dim("rows", min=1, max=9)}]
LOG = []


@torch.library.custom_op("parts_test::note", mutates_args=())
def note(x: torch.Tensor, label: str) -> None:
    LOG.append(label)


note.register_fake(lambda x, label: None)


def partitioned(forward, supported, shapes=ROWS, **attributes):
    """The partition, after checking its compiled parts against the model at two sizes."""
    model = module_of(forward, **attributes)
    result = ek.partition(torch.export.export(model, (X,), dynamic_shapes=shapes), supported)
    run = linked(result)
    for x in (X, X[:3]):
        assert_same(run(x.clone()), model(x.clone()))
    return result


def reasons(result):
    return {entry.op.split(".")[-2:][0]: entry.reason for entry in result.unsupported}


@pytest.fixture(scope="module")
def layers():
    model = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 1))
    model[4].register_forward_hook(lambda *call: {"y": call[2]})
    program = ek.export(model, (X,), dynamic_shapes=ROWS)
    return model, program, ek.partition(program, all_but("gelu"))


def test_a_part_has_its_own_weights_dims_and_contract(layers):
    model, _, result = layers
    assert [list(part.state_dict) for part in result.parts] == [
        [f"{index}.weight", f"{index}.bias"] for index in (0, 2, 4)
    ]
    assert result.parts[1].state_dict["2.weight"] is model[2].weight
    contract = ek.InputContract.from_program(reloaded(result.parts[1]))
    assert str(contract.dims["rows"]) == "rows: between 1 and 9"
    assert [violation.code for violation in contract.violations(torch.ones(10, 3))] == ["range"]


def test_a_saved_partition_runs_with_its_saved_parts(layers):
    model, program, result = layers
    assert_sound(result.program, like=program)
    again = ek.Partition(program=reloaded(result.program), parts=tuple(map(reloaded, result.parts)))
    assert_same(linked(again)(input=X[:1]), model(X[:1]))


def test_gradients_flow_through_the_program(layers):
    model, _, result = layers
    actual, expected = (
        torch.autograd.grad(run(X)["y"].sum(), model[0].weight)
        for run in (result.program.module(), model)
    )
    assert_same(actual, expected)


def test_what_stayed_outside_is_listed_by_op_and_module(layers):
    *_, result = layers
    assert pickle.loads(pickle.dumps(result.unsupported)) == tuple(
        ek.UnsupportedOp(
            op="aten.gelu.default", module=module, nodes=(name,), reason="it is not supported"
        )
        for module, name in (("1", "gelu"), ("3", "gelu_1"))
    )
    assert str(result) == (
        "3 parts, and 2 calls outside\n"
        "  aten.gelu.default: 2 calls in 1 and 3 (it is not supported)"
    )


def test_linking_calls_the_compiled_parts_behind_the_contract(layers):
    *_, result = layers
    run = result.link([*map(compiled, result.parts[:2]), lambda x: [x[:, :1] * 0 + 7]])
    assert run(X)["y"].tolist() == [[7]] * 4
    with pytest.raises(ek.InputError, match="rows must be between 1 and 9"):
        run(torch.ones(10, 3))


def test_linking_the_wrong_things(layers):
    _, program, result = layers
    with pytest.raises(ValueError, match="compiled has 1 callable, but the partition has 3 parts"):
        result.link([print])
    with pytest.raises(TypeError, match=r"compiled\[0\] must be callable.*checked_module"):
        result.link(result.parts)
    with pytest.raises(
        TypeError, match=r"compiled\[0\] must return a tuple of 1 tensor.*f32\[4, 3"
    ):
        result.link([torch.sin] * 3)(X)
    with pytest.raises(ek.GraphError, match="the program calls 0 parts, but there are 3"):
        ek.Partition(program=program, parts=result.parts).link([torch.sin] * 3)


def test_a_second_partition_of_what_is_left(layers):
    model, _, first = layers
    second = ek.partition(first.program, all_but("wrap"))
    assert ops_by_part(second) == [["gelu"], ["gelu"]]
    assert_same(linked(second)(X), model(X))
    assert ek.partition(first.program, lambda node: False).parts == ()


def test_parts_are_numbered_from_zero_beside_numbered_layers(layers):
    bodies = dict(layers[2].program.graph_module.named_children())
    assert list(bodies) == ["part_0", "part_1", "part_2"]


def test_the_model_may_have_attributes_that_are_named_like_parts():
    result = partitioned(
        lambda self, x: self.part_0(x.cos()) * self.part_1,
        all_but("linear"),
        part_0=nn.Linear(3, 3),
        part_1=nn.Parameter(torch.randn(3)),
    )
    assert ops_by_part(result) == [["cos"], ["mul"]]


def test_a_weight_is_prepared_in_the_part_that_uses_it():
    result = partitioned(
        lambda self, x: x.sin().cos() @ self.weight.t(),
        all_but("cos"),
        weight=nn.Parameter(torch.randn(2, 3)),
    )
    assert ops_by_part(result) == [["sin"], ["t", "matmul"]]


def test_a_part_reads_sizes_itself_and_takes_those_that_its_tensors_hide():
    def forward(self, x):
        return x.sin().view(x.shape[0], -1, 1).flatten().tan().cos()

    shapes = [{0: Dim("rows", max=9), 1: Dim("columns", max=9)}]
    result = partitioned(forward, all_but("sin", "tan"), shapes)
    assert ops_by_part(result) == [["sym_size", "view", "flatten"], ["cos"]]
    assert [len(part.graph_signature.user_inputs) for part in result.parts] == [1, 3]
    contract = ek.InputContract.from_program(result.parts[1])
    assert sorted(contract.dims) == ["columns", "rows"]
    assert contract.violations(torch.ones(7), 2, 3)


def test_sizes_from_data_cross_both_ways_and_floats_do_not():
    def forward(self, x):
        return x[x > 0].sin().cos().tan() * x.sum().item()

    result = partitioned(forward, all_but("cos"))
    assert "index" in ops_by_part(result)[0]
    assert ops_by_part(result)[1] == ["tan"]
    assert reasons(result)["item"] == "a part returns only dense tensors"
    assert_same(reloaded(result.program).module()(X), forward(None, X))


@pytest.mark.parametrize("count", [3, 100])
def test_a_part_accepts_its_own_example_of_a_size_from_data(count):
    def forward(self, x, mask):
        picked = mask.nonzero()
        torch._check(picked.shape[0] >= count - 1)
        return (x[:, None] * picked.t()).flatten().relu().cos()

    args = torch.ones(5), torch.ones(count)
    program = ek.export(module_of(forward), args, dynamic_shapes=["n", None])
    for part in ek.partition(program, lambda node: node.name not in ("nonzero", "relu")).parts:
        ek.InputContract.from_program(part).check(*part.example_inputs[0])


def test_a_result_gets_back_the_strides_that_a_later_view_needs():
    def forward(self, x):
        return x.t().sin()[None].expand(2, -1, -1).transpose(1, 2).view(2, -1)

    assert len(partitioned(forward, all_but("transpose", "view")).parts) == 1


def test_a_write_is_in_a_part_only_with_the_tensor_that_it_writes():
    def forward(self, x):
        self.total.add_(x.sum())
        return x.sin().mul_(x.cos().tan()) + x.exp().relu_() * self.total

    result = partitioned(forward, all_but("tan", "exp"), total=nn.Buffer(torch.zeros(())))
    assert ops_by_part(result) == [["sum", "cos"], ["sin", "mul_", "mul", "add"]]
    assert reasons(result)["add_"] == reasons(result)["relu_"] != "it is not supported"
    assert not result.parts[1].state_dict


def test_a_view_that_is_written_outside_is_made_outside():
    def forward(self, x):
        y = x.sin()
        y[0].fill_(2)
        return y

    assert ops_by_part(partitioned(forward, all_but("fill_"))) == [["sin"]]


def test_side_effects_stay_outside_and_in_order():
    def forward(self, x):
        note(x.sin().cos(), "first")
        note(x, "second")
        return x.tan()

    LOG.clear()
    result = partitioned(forward, all_but())
    assert LOG == ["first", "second"] * 4
    assert reasons(result) == {"note": "it has a side effect"}


def test_a_failed_assertion_still_comes_before_a_write():
    def forward(self, x):
        torch._assert_async(x.sin().cos().sum() > 100)
        self.count.add_(1)
        return x

    program = torch.export.export(module_of(forward, count=nn.Buffer(torch.zeros(()))), (X,))
    module = ek.partition(program, all_but("cos")).program.module()
    with pytest.raises(RuntimeError):
        module(X)
    assert module.count == 0


@pytest.mark.parametrize("declined", ["cos", "_assert_scalar", "nonzero"])
def test_an_assertion_still_reads_the_size_that_it_is_about(declined):
    def forward(self, x):
        found = x[:, 0].nonzero()
        torch._check(found.shape[0] == x.shape[0])
        return found.cos().sin()

    result = partitioned(forward, all_but(declined))
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        result.program.module()(X * 0)


def test_one_tensor_may_be_passed_twice():
    def forward(self, x, y):
        x.add_(x.sin().cos())
        return y.tan()

    program = torch.export.export(module_of(forward), (X.clone(), X.clone()))
    x, y = X.clone(), X.clone()
    assert_same(ek.partition(program, all_but("cos")).program.module()(x, x), forward(None, y, y))


def test_a_block_is_supported_only_with_all_its_calls():
    def forward(self, x):
        with torch.no_grad():
            x = x.sin()
        return x.cos()

    result = partitioned(forward, all_but("sin"))
    assert ops_by_part(result) == [["cos"]]
    assert result.unsupported[0].reason == "its body calls aten.sin.default, which is not supported"


def test_nothing_inside_vmap_is_in_a_part():
    result = partitioned(lambda self, x: torch.vmap(torch.sin)(x.cos()).tan(), all_but())
    assert ops_by_part(result) == [["cos"], ["tan"]]


def test_a_piece_whose_inputs_share_a_dim_is_traced_again_without_reading_strides():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 4), nn.ReLU()
            self.positions = nn.Buffer(torch.arange(64)[None])

        def forward(self, a, m):
            masked = self.head(self.embed(a)) * m[..., None] + self.positions[:, : a.shape[1], None]
            return (masked + torch.arange(a.shape[1])[:, None]).tanh()

    ids = torch.ones(2, 6, dtype=torch.int64)
    program = ek.export(Masked(), (ids, ids), dynamic_shapes=["batch seq", "batch seq"])
    (part,) = ek.partition(program, lambda node: node.name != "tanh").parts
    for piece in (part, ek.split_program(program, ["head"])[1]):
        assert "sym_stride" not in piece.run_decompositions({}).graph_module.code
