"""Which op `compare` blames, and what it says."""

import math
import pickle

import pytest
import torch
from torch import nn

import exportkit as ek
from tests.compare.support import aten, backend, noisy, perceptron, to_bfloat16
from tests.support.generated import Recipe, Step
from tests.support.programs import module_of, reloaded

GELU = aten.gelu.default
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def program():
    return perceptron()


def export(forward, *args, **attributes):
    return torch.export.export(module_of(forward, **attributes), args or (X.clone(),))


def blamed(*args, **kwargs):
    result = ek.compare(*args, **kwargs)
    return result.culprit and result.culprit.name


def one_element(tensor):
    return tensor.index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(4.0))


@pytest.mark.parametrize("rounding", [None, to_bfloat16, noisy(2e-3)])
@pytest.mark.parametrize("fault", [lambda x: x * 1.05, one_element, lambda x: x * math.nan])
def test_one_wrong_op_amid_rounding(program, rounding, fault):
    result = ek.compare(program, backend(["gelu_3"], fault, rounding))
    assert not result
    assert (result.culprit.name, result.culprit.module) == ("gelu_3", "3.1")


def test_rounding_alone_has_no_culprit(program):
    result = ek.compare(program, backend(rounding=to_bfloat16))
    assert (result.ok, result.culprit) == (False, None)
    assert "builds up from rounding" in str(result)
    assert ek.compare(program, backend(rounding=to_bfloat16), rtol=0.1).ok


def test_the_first_of_several_faults(program):
    assert blamed(program, backend([GELU], lambda x: x * 1.001)) == "gelu"
    assert blamed(program, backend([GELU], rounding=to_bfloat16)) == "gelu"
    assert blamed(program, backend(["linear_1", "gelu_3"], lambda x: x * 1.1)) == "linear_1"


def test_an_op_that_magnifies_rounding_is_not_blamed():
    program = export(lambda self, x: ((x.sin() + 300) - (x.cos() + 300)).tanh())

    def rounds_what_it_returns(program, args):
        def run(*args):
            result = program.module()(*args)
            return torch.utils._pytree.tree_map(to_bfloat16, result)

        return run

    result = ek.compare(program, rounds_what_it_returns)
    assert max(result.rows, key=lambda row: row.own_error).own_error > 0.5
    assert result.culprit is None


def test_a_mask_that_rounds_to_infinity_is_no_fault():
    lowest = torch.finfo(torch.float32).min
    program = export(lambda self, x: x.sin().masked_fill(x > 1, lowest).softmax(-1).exp())
    assert blamed(program, backend(["exp"], rounding=to_bfloat16)) == "exp"
    assert blamed(program, backend(["masked_fill"], lambda x: x + 1)) == "masked_fill"


def test_a_fault_in_small_values():
    program = export(lambda self, x: (x * 1e-7).sin() * 1e7)
    assert blamed(program, backend(["sin"], lambda x: x * 2)) == "sin"


def test_a_fault_that_the_results_hide():
    result = ek.compare(export(lambda self, x: x.exp().argmax(1)), backend(["exp"]))
    assert (result.ok, result.culprit.name, result.differences) == (False, "exp", ())


def test_a_wrong_index_that_the_next_op_would_refuse():
    def wrong(program, args):
        if isinstance(result := program.module()(*args), tuple):
            result[1]["argmax"] += 100
        return lambda *args: result

    result = ek.compare(export(lambda self, x: x[x.argmax(0)].sin()), wrong)
    assert result.culprit.name == "argmax"
    assert [row.own_error for row in result.rows[1:]] == [None, 0]


def test_a_fault_that_returning_the_values_hides(program):
    def fusing(program, args):
        fuses = len(program.graph_signature.user_outputs) == 1
        return backend(["linear"] if fuses else [])(program, args)

    result = ek.compare(program, fusing)
    assert (result.ok, result.culprit) == (False, None)
    assert "minify" in result.notes[0]


def test_an_op_that_returns_nothing():
    def forward(self, x):
        y = x.cos()
        torch._foreach_mul_([y], 2.0)
        return y.sin()

    def wrong(program, args):
        next(node for node in program.graph.nodes if "foreach" in node.name).update_arg(1, 3.0)
        return program.module()

    assert "foreach_mul" in blamed(export(forward), wrong)


def test_values_inside_no_grad_and_shared_bodies_have_rows(program):
    inner = torch.no_grad()(lambda x: x.sin().exp().cos())
    assert blamed(export(lambda self, x: inner(x) + 1), backend([aten.exp.default])) == "exp"
    shared = ek.deduplicate_subgraphs(perceptron(8))
    assert "invoke_subgraph" in str(shared.graph)
    result = ek.compare(perceptron(8), shared)
    assert (result.ok, result.unmatched, {row.error for row in result.rows}) == (True, (), {0})


def test_random_ops():
    program = export(lambda self, x: (x + torch.rand_like(x)).sin())
    assert ek.compare(program, backend()).ok

    def reseeding(program, args):
        torch.manual_seed(12345)
        return program.module()

    result = ek.compare(program, reseeding)
    assert result.culprit is None
    assert result.notes == ("The two sides draw different random numbers in rand_like.",)


def test_uninitialized_memory_is_not_compared():
    program = export(lambda self, x: torch.empty_like(x).t().copy_(x.t()).sin())
    assert ek.compare(program, backend(["empty_like"], lambda x: x.fill_(7))).ok


def test_writes_are_compared_and_nothing_is_changed():
    def forward(self, x, *, options):
        self.total.add_(x.mul_(options["gain"]).sum())
        return x.sin() * self.weight + torch.rand(())

    model = module_of(forward, total=nn.Buffer(torch.zeros(())), weight=nn.Parameter(X.clone()))
    x, options = X.clone(), {"options": {"gain": 2}}
    program = torch.export.export(model, (x,), options)
    random_state = torch.get_rng_state()

    def careless(program, args):
        program.state_dict["weight"].data.zero_()
        return lambda x, gain: program.module()(x.clone(), gain)

    differences = ek.compare(program, careless, (x,), options).differences
    assert [line.partition(" is ")[0] for line in differences] == ["output", "after the call, x"]
    assert ek.compare(program, backend(), (), {"x": x, **options}).ok
    assert ek.compare(program, program.run_decompositions()).ok
    other = ek.copy_program(program)
    ek.set_state_(other, "total", torch.ones(()))
    assert ek.compare(program, other).differences[0].startswith("after the call, self.total is")
    assert torch.equal(x, X) and torch.equal(model.weight, X) and model.total == 0
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_back_end_by_name_and_one_that_returns_arrays(program):
    def arrays(program, args):
        leaves = torch.utils._pytree.tree_leaves
        return lambda *args: [leaf.numpy() for leaf in leaves(program.module()(*args))]

    assert ek.compare(export(lambda self, x: x.sin().cos()), "eager").ok
    assert ek.compare(program, arrays).ok


def quantized(program, levels):
    result = ek.copy_program(program)
    for layer in range(5):
        weight = program.state_dict[f"{layer}.0.weight"]
        step = weight.abs().max() / levels.get(layer, 127)
        ek.set_state_(result, f"{layer}.0.weight", (weight / step).round() * step)
    return result


def test_the_layer_that_was_quantized_badly(program):
    other = reloaded(quantized(program, {3: 3}).run_decompositions())
    result = ek.compare(program, other)
    assert (result.culprit.name, result.culprit.module, result.unmatched) == ("linear_3", "3.0", ())
    assert blamed(other, quantized(program, {})) is not None
    assert ek.compare(program, quantized(program, {}), rtol=0.1).ok


def test_a_folded_layer_stands_for_its_norm():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(5)]
    for block in blocks:
        block[1].running_var.uniform_(0.1, 0.5)
    program = torch.export.export(nn.Sequential(*blocks).eval(), (X[None],))
    folded = ek.fold_batch_norm(program)
    result = ek.compare(program, folded)
    assert result.ok and max(row.error for row in result.rows) < 1e-4
    assert result.unmatched == ("conv1d", *(f"conv1d_{index}" for index in range(1, 5)))

    ek.set_state_(folded, "1.0.bias", folded.constants["1.0.bias"] + 0.5)
    result = ek.compare(program, folded)
    assert result.culprit.module == "1.1"
    assert "no value for conv1d_1, so the fault may lie there too" in result.notes[0]


@pytest.mark.parametrize("name", ["gelu_2", "layer_norm_4"])
def test_a_replacement_without_provenance(program, name):
    other = ek.copy_program(program)
    (old,) = [node for node in other.graph.nodes if node.name == name]
    with other.graph.inserting_after(old):
        old.replace_all_uses_with(other.graph.call_function(aten.relu.default, old.args[:1]))
    other.graph.erase_node(old)
    ek.sync_signature_(other)
    assert blamed(program, other) == name


def test_a_second_export_with_another_module(program):
    assert blamed(program, perceptron(activation=nn.SiLU)) == "gelu"


def test_text_and_pickle():
    model = nn.Sequential(nn.ReLU(), nn.Hardtanh(), nn.Softsign())
    program = torch.export.export(model, (torch.tensor([1.0, 1.0]),))
    result = ek.compare(program, backend(["hardtanh"], lambda x: x * 3))
    expected = """\
Compared 5 values: the culprit is hardtanh (aten.hardtanh.default) in 1.

   node      module    error  own error
   relu      0             0          0
>  hardtanh  1       1.0e+00    1.0e+00
   abs_1     2       1.0e+00          0
   add       2       5.0e-01          0

output is off by up to 0.25: at [0] it is 0.75, not 0.5"""
    assert str(result) == expected
    assert pickle.loads(pickle.dumps(result)) == result
    assert str(ek.compare(program, program)) == "Compared 5 values: the two agree."


def test_refusals(program):
    with pytest.raises(ek.InputError, match=r"expected f32\[8, 16\], got f32\[4, 8\]"):
        ek.compare(program, program, (X,))
    with pytest.raises(TypeError, match="got a module"):
        ek.compare(program, program.module())
    with pytest.raises(ValueError, match="did you mean inductor"):
        ek.compare(program, "inductr")
    with pytest.raises(ValueError, match="program returns 1 value and other returns 2"):
        ek.compare(program, ek.add_outputs(program, ["gelu"]))
    with pytest.raises(ek.UnsupportedError, match="must compile the program that it is given"):
        ek.compare(program, lambda candidate, args: program.module())
    with pytest.raises(ek.UnsupportedError, match="weight is a meta or fake tensor"):
        on_meta = torch.export.export(nn.Linear(8, 8, device="meta"), (X.to("meta"),))
        ek.compare(on_meta, on_meta)


@pytest.mark.parametrize(
    ("step", "op", "seed"),
    [("cond", "flip", 1), ("map", "sqrt", 0)],
)
def test_a_fault_inside_control_flow(step, op, seed):
    def wrong(program, args):
        for module in program.graph_module.modules():
            for node in module.graph.find_nodes(
                op="call_function", target=getattr(aten, op).default
            ):
                node.target, node.args = aten.cos.default, node.args[:1]
            module.recompile()
        return program.module()

    recipe = Recipe((Step("halve_"), Step(step), Step("sin")))
    result = ek.compare(recipe.export(), wrong, recipe.inputs(seed=seed))
    assert result.culprit.module == "steps.1"
    assert result.notes == (
        f"Inside {result.culprit.name}, the culprit is {op} (aten.{op}.default).",
    )


def test_a_write_that_only_one_program_makes():
    def forward(self, x):
        self.total.add_(1)
        return x.sin()

    total = nn.Buffer(torch.zeros(()))
    writing = export(forward, total=total, tied=total)
    idle = export(lambda self, x: x.sin(), total=nn.Buffer(torch.zeros(())))
    assert ek.compare(writing, idle).differences == ("after the call, self.total is 0, not 1",)
    assert ek.compare(idle, writing).differences == ("after the call, self.total is 1, not 0",)
    functional = export(forward, total=total).run_decompositions({})
    ek.add_state_(functional, "tied", functional.state_dict["total"], kind="buffer")
    assert ek.compare(writing, functional).ok


def counting(self, x):
    self.total.add_(1)
    return x.sin()


def test_a_written_weight_that_the_other_program_lacks():
    total = nn.Buffer(torch.zeros(()))
    writing = export(counting, total=total, tied=total)
    lost = "the call changes self.total, which the other program does not have"
    assert ek.compare(writing, export(lambda self, x: x.sin())).differences[0] == lost
    assert ek.compare(writing, export(counting, total=total)).ok
    inner = module_of(counting, total=total)
    assert ek.compare(writing, export(lambda self, x: self.inner(x), inner=inner)).ok


@pytest.mark.parametrize("functional", [False, True])
def test_a_back_end_that_forgets_a_write(functional):
    def forgetful(program, args):
        return lambda *args: ek.checked_module(program)(*args)

    def keeping_its_own(program, args):
        return ek.checked_module(program)

    program = export(counting, total=nn.Buffer(torch.zeros(())))
    program = program.run_decompositions({}) if functional else program
    result = ek.compare(program, forgetful)
    assert (result.differences, result.notes) == (("after the call, self.total is 0, not 1",), ())
    result = ek.compare(program, keeping_its_own)
    assert (result.ok, result.notes) == (True, ())


def test_a_named_back_end_that_drops_a_write():
    @torch._dynamo.register_backend
    def dropping_writes(module, args):
        for node in module.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
            node.target = aten.add.Tensor
        module.recompile()
        return module

    program = export(counting, total=nn.Buffer(torch.zeros(())))
    assert ek.compare(program, "eager").ok
    assert ek.compare(program, "dropping_writes").differences == (
        "after the call, self.total is 0, not 1",
    )


def test_a_program_that_has_room_for_one_call():
    program = export(lambda self, x: x[self.at.add_(3)], at=nn.Buffer(torch.tensor([0])))
    result = ek.compare(program, backend())
    assert result.ok
    assert result.notes == (
        "Writes to weights were not compared, as the test with two calls raised.",
    )


@pytest.mark.parametrize("exporter", [ek.export, torch.export.export])
def test_strings_in_a_result(exporter):
    def labelled(label):
        return exporter(module_of(lambda self, x: (x.sin(), label)), (X,))

    assert ek.compare(labelled("cat"), backend()).ok
    assert ek.compare(labelled("cat"), labelled("cat")).ok
    result = ek.compare(labelled("cat"), labelled("dog"))
    assert result.differences == ("output[1] is 'dog', not 'cat'",)


def test_leaves_are_paired_by_key():
    def keyed(keys, forward):
        given = {key: X + (key == "a") for key in keys}
        return torch.export.export(module_of(forward), (), given)

    program = keyed("ab", lambda self, a, b: {"a": a.sin(), "b": b.cos()})
    assert ek.compare(program, keyed("ba", lambda self, a, b: {"b": b.cos(), "a": a.sin()})).ok
    assert not ek.compare(program, keyed("ab", lambda self, a, b: {"b": a.sin(), "a": b.cos()})).ok


@pytest.mark.parametrize("start", [900, 2**60])
def test_an_integer_that_is_off_by_one_amid_rounding(start):
    def wrong(program, args):
        next(node for node in program.graph.nodes if node.name == "add").update_arg(1, 2)
        return backend(rounding=to_bfloat16)(program, args)

    program = export(lambda self, x, i: x[(i + 1) % 4].sin().exp(), X, torch.arange(4) + start)
    assert blamed(program, wrong) == "add"


def test_a_guarded_runtime_is_sent_to_verify():
    model = torch.nn.ReLU()
    program = ek.export(model, (torch.ones(2),))
    with pytest.raises(TypeError, match="Use verify"):
        ek.compare(program, ek.guard(model, ek.InputContract.from_program(program)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.float4_e2m1fn_x2, torch.float8_e4m3fn])
def test_dtypes_that_have_few_kernels(dtype):
    def viewed(scale):
        def forward(self, x):
            return (x * scale).view(dtype), self.weight

        weight = torch.nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)
        return ek.export(module_of(forward, weight=weight), (torch.tensor([1.0, 2.0]),))

    program = viewed(2)
    assert ek.compare(program, program).ok
    assert not ek.compare(program, viewed(40)).ok
