"""`summarize` against torch's counter and against the memory of a real run."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import exportkit as ek
from exportkit._torch.versions import is_at_least
from tests.compare.support import perceptron
from tests.support.generated import Recipe, Step, recipes
from tests.support.programs import module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import FORMS, program_of
from tests.support.steps import CONTROL_FLOW, LOW_PRECISION, STEPS

FLAT = [name for name in STEPS if name not in {*CONTROL_FLOW, *LOW_PRECISION, "nonzero"}]


def counted(model, *args):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*args)
    return counter


def sizes_for(recipe, program, batch, height):
    call = recipe.inputs(batch, height)
    return call, ek.InputContract.from_program(program).sizes(*call)


@examples(2)
@given(recipes(), FORMS, st.integers(2, 8), st.integers(2, 8))
def test_flops_equal_the_counters(recipe, form, batch, height):
    steps = (*recipe.steps, Step("conv"), Step("product"))
    # Every step is returned, as decomposing drops the others.
    recipe = Recipe(steps, tuple(range(len(steps))), recipe.dims, recipe.dtype)
    program = program_of(recipe, form)
    call, sizes = sizes_for(recipe, program, batch, height)
    summary, counter = ek.summarize(program, sizes), counted(recipe.model(), *call)
    assert summary.flops == counter.get_total_flops() > 0
    last = f"steps.{len(steps) - 1}"
    product = counter.get_flop_counts()[f"Generated.{last}"]
    assert summary.modules[last].flops == sum(product.values())


class Meter(fx.Interpreter):
    """Measures the storages that are alive after each node. The interpreter frees the others."""

    def measure(self, *inputs):
        self.given = {StorageWeakRef(each.untyped_storage()) for each in inputs}
        self.sizes, self.peak = {}, 0
        self.run(*inputs)
        return self.peak

    def run_node(self, node):
        value = super().run_node(node)
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(value)):
            self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        live = (n for ref, n in self.sizes.items() if not ref.expired() and ref not in self.given)
        self.peak = max(self.peak, sum(live))
        return value if node.users else None


@examples(3)
@given(recipes(FLAT), FORMS, st.integers(2, 8), st.integers(2, 8))
def test_the_peak_is_that_of_a_real_run(recipe, form, batch, height):
    program = program_of(recipe, form)
    call, sizes = sizes_for(recipe, program, batch, height)
    state = [each.value for each in ek.named_state(program).values()]
    with torch.no_grad():
        assert ek.summarize(program, sizes).peak_bytes == Meter(program.graph_module).measure(
            *state, *call
        )


def test_attention_and_recurrent_layers():
    def forward(self, x):
        heads = self.lstm(self.gru(x)[0])[0].unflatten(-1, (2, 4)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads)

    model = module_of(forward, gru=nn.GRU(8, 8), lstm=nn.LSTM(8, 8))
    x = torch.ones(3, 5, 8)
    program = torch.export.export(model, (x,))
    summary = ek.summarize(program)
    assert summary.flops == counted(model, x).get_total_flops()
    with sdpa_kernel(SDPBackend.MATH):
        unfused = counted(model, x).get_total_flops()
        assert ek.summarize(program).flops == unfused
    if is_at_least("2.15"):  # It has a formula for the CPU's fused attention.
        assert summary.flops == unfused
    else:
        assert "aten.scaled_dot_product_attention.default" in summary.uncounted
        assert f"would add {unfused - summary.flops:,} FLOPs" in summary.notes[0]


def test_a_registered_formula_and_an_op_without_one():
    for name in ("priced", "unpriced"):
        op = torch.library.custom_op(
            f"summarize::{name}", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        op.register_fake(torch.empty_like)
    ops = torch.ops.summarize
    register_flop_formula(ops.priced)(lambda shape, out_shape: 7 * shape.numel())
    model = module_of(lambda self, x: ops.unpriced(ops.priced(x.t())))
    summary = ek.summarize(torch.export.export(model, (torch.ones(2, 3),)))
    assert (summary.flops, summary.uncounted) == (42, {"summarize.unpriced.default": 1})


def test_control_flow():
    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda v: v @ self.w, lambda v: v @ self.w @ self.w, (x,))
        x = map_rows(lambda row: (row[None] @ self.w)[0], x)
        start = torch.tensor(0)
        return while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v @ self.w), (start, x))[1]

    model = module_of(forward, w=nn.Buffer(torch.ones(4, 4)))
    program = torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=[{0: Dim("rows")}])
    summary = ek.summarize(program, {"rows": 10})
    assert summary.flops == (2 + 1 + 1) * (2 * 10 * 4 * 4)
    assert summary.notes == ("One round is counted for while_loop.",)
    assert summary.peak_bytes >= 3 * (10 * 4 * 4)


def test_calls_inside_vmap_count_for_the_whole_batch():
    def forward(self, x):
        return torch.vmap(torch.vmap(lambda row: row @ (self.w @ self.w)), 1)(x) @ self.w

    model = module_of(forward, w=nn.Buffer(torch.ones(4, 4)))
    program = torch.export.export(model, (torch.ones(3, 5, 4),), dynamic_shapes=[{0: Dim("rows")}])
    summary = ek.summarize(program, {"rows": 7})
    assert summary.flops == counted(model, torch.ones(7, 5, 4)).get_total_flops()
    assert summary.peak_bytes == 2 * (7 * 5 * 4 * 4)


def test_shared_bodies_count_for_each_caller():
    program = perceptron(8)
    shared = ek.deduplicate_subgraphs(program)
    assert "invoke_subgraph" in str(shared.graph)
    assert ek.summarize(shared).modules == ek.summarize(program).modules


def test_a_size_from_data():
    model = module_of(lambda self, x: self.head(x[x[:, 0] > 0]), head=nn.Linear(4, 2))
    program = torch.export.export(model, (torch.ones(6, 4),))
    summary = ek.summarize(program)
    assert summary.flops == 0
    assert "aten.linear.default" not in summary.uncounted  # It has a formula.
    assert summary.notes[0].endswith("give u0 among the sizes.")
    given = ek.summarize(program, {"u0": 5})
    assert (given.flops, given.notes, given.sizes) == (2 * 5 * 4 * 2, (), {"u0": 5})


def test_tied_weights_count_once():
    flat = torch.zeros(100)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10), nn.Linear(10, 2, bias=False))
    model[1].weight = model[0].weight
    model[1].bias, model[2].weight = nn.Parameter(flat[15:25]), nn.Parameter(flat[:20].view(2, 10))
    model[2].unused = nn.Buffer(torch.zeros(1, dtype=torch.int8).expand(50))
    summary = ek.summarize(torch.export.export(model, (torch.tensor([1]),)))
    weights = {name: each.weight_bytes for name, each in summary.modules.items()}
    assert weights == {"": 160 + 25 * 4 + 1, "0": 160, "1": 200, "2": 81}


def test_huge_sizes_and_weights_without_data():
    with torch.device("meta"):
        model, x = nn.Linear(2**20, 2**20), torch.ones(5, 2**20)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: 2 * Dim("half") + 1}])
    summary = ek.summarize(program, {"half": 2**20})
    assert summary.flops == 2 * (2**21 + 1) * 2**40
    assert summary.weight_bytes == 4 * (2**40 + 2**20)
    assert ek.summarize(program).sizes == {"half": 2}


def test_text_pickle_and_refusals():
    model = nn.Sequential(nn.Sequential(nn.Linear(64, 256), nn.GELU()), nn.Linear(256, 8))
    shapes = [{0: Dim("batch", min=1, max=64)}]
    program = ek.export(model, (torch.ones(2, 64),), dynamic_shapes=shapes)
    summary = ek.summarize(program, {"batch": 32})
    expected = """\
At batch=32: 1.2 M FLOPs, 73.0 KiB of weights, and 64.0 KiB of activations at the peak.

module   ops    FLOPs   weights
(model)    3    1.2 M  73.0 KiB
0          2    1.0 M  65.0 KiB
1          1  131.1 k   8.0 KiB

No formula counts aten.gelu.default (1)."""
    assert summary.table(depth=1) == expected
    assert "0.1  " in str(summary)
    assert pickle.loads(pickle.dumps(summary)) == summary
    assert ek.summarize(reloaded(program), {"batch": 32}) == summary
    with pytest.raises(ek.InputError, match="no dim 'rows'; its dims are batch"):
        ek.summarize(program, {"rows": 3})
    with pytest.raises(ek.InputError, match="between 1 and 64"):
        ek.summarize(program, {"batch": 65})
