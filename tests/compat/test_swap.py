"""torch's own exporter, with our helpers in the place of its own."""

import inspect

import pytest
import torch
from torch import nn
from torch._export import utils
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit import compat
from tests.compat.support import outline, swapped
from tests.support import models
from tests.support.programs import assert_same, assert_sound, module_of

both_tracers = pytest.mark.parametrize("strict", [False, True])


def assert_swap_changes_nothing(make):
    """`make` gives the same program either way, before and after decomposition."""
    expected = [program := make(), program.run_decompositions()]
    with swapped() as called:
        actual = [program := make(), program.run_decompositions()]
        assert_sound(program)
    args, kwargs = program.example_inputs
    for ours, theirs in zip(actual, expected, strict=True):
        assert outline(ours) == outline(theirs)
        assert_same(ours.module()(*args, **kwargs), theirs.module()(*args, **kwargs))
    return called


@pytest.mark.long
@pytest.mark.parametrize(("name", "strict"), [models.slow("llama", False), ("resnet", True)])
def test_real_models(name, strict):
    case = models.build(name, layers=1)
    example = case.inputs(2, 7)
    called = assert_swap_changes_nothing(lambda: export(case.model, (), example, strict=strict))
    assert "placeholder_naming_pass" in called


def regions(self, input, mul, *, scales):
    x = self.head(input) * self.table * self.cache * mul["a"][0]
    with torch.no_grad():
        y, z = x * scales[1], x.sin()
    with torch.autocast("cpu", enabled=False):
        y = self.head(y)
    with torch.enable_grad():
        z = z * 2
    return y * z, z, None, x * scales[0]


@both_tracers
def test_every_kind_of_state_with_grad_and_autocast_regions(strict):
    model = module_of(regions, head=nn.Linear(2, 2), table=torch.randn(2))
    model.cache = nn.Buffer(torch.randn(2), persistent=False)
    args, kwargs = (torch.randn(3, 2), {"a": [torch.randn(2)]}), {"scales": (torch.randn(2), 3)}
    shapes = [{0: Dim("n")}, {"a": [None]}, (None, None)]
    called = assert_swap_changes_nothing(
        lambda: export(model, args, kwargs, dynamic_shapes=shapes, strict=strict)
    )
    assert called >= {
        *("sequential_split", "node_inline_", "node_replace_", "placeholder_naming_pass"),
        *("_collect_param_buffer_metadata", "_populate_param_buffer_metadata_to_new_gm"),
        *("_collect_and_set_constant_attrs", "_overwrite_signature_for_non_persistent_buffers"),
        *("_detect_fake_mode_from_gm", "_get_shape_env_from_gm", "remove_proxy_from_state_dict"),
    }


def branches(self, x, ys):
    self.steps.add_(0)
    ys.mul_(1)
    torch.ops.aten._print("")
    x = torch.cond(x.sum() > 0, lambda x: x * self.gain, lambda x: x - self.gain, (x,))
    return torch._higher_order_ops.map(lambda y, x: y + x, ys, x), x.nonzero()


@pytest.mark.long
@both_tracers
def test_control_flow_mutation_and_effects(strict):
    model = module_of(branches, gain=nn.Parameter(torch.ones(2)), steps=nn.Buffer(torch.zeros(1)))
    args = torch.ones(2), torch.ones(3, 2)
    assert_swap_changes_nothing(lambda: export(model, args, strict=strict))


def test_a_graph_of_symbolic_numbers_alone():
    model = module_of(lambda self, n: n * 2)
    assert_swap_changes_nothing(lambda: export(model, (4,), dynamic_shapes=[Dim.DYNAMIC]))


@both_tracers
def test_exporting_a_module_again_keeps_its_tags(strict):
    model = module_of(lambda self, x: self.head(x), head=nn.Linear(2, 2))
    x, shapes = torch.ones(3, 2), [{0: Dim("n", max=9)}]
    program = export(model, (x,), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta["custom"] = {"was": node.name}
    module = program.module(check_guards=False)
    assert_swap_changes_nothing(lambda: export(module, (x,), dynamic_shapes=shapes, strict=strict))


def test_calls_on_fake_tensors_with_symbolic_sizes():
    n = Dim("n", min=3, max=9)
    model = module_of(lambda self, x, y: x.sum(1) + y[1:])
    program = export(model, (torch.ones(4, 2), torch.ones(5)), dynamic_shapes=[{0: n}, {0: n + 1}])
    assert_sound(program)

    def guards_after_a_call():
        mode = FakeTensorMode(shape_env=ShapeEnv())
        x, y = (mode.from_tensor(t) for t in (torch.ones(20, 2), torch.ones(21)))
        with mode:
            assert isinstance(program.module(check_guards=False)(x, y).shape[0], torch.SymInt)
        return [str(guard.expr) for guard in mode.shape_env.guards]

    expected = guards_after_a_call()
    with swapped() as called:
        assert guards_after_a_call() == expected
        assert "_check_input_constraints_for_graph" in called
        with pytest.raises(RuntimeError, match="must be between 3 and 9"):
            torch.export.unflatten(program)(torch.ones(20, 2), torch.ones(21))


def test_the_swap_lets_torch_export_an_argument_that_is_a_keyword_in_lower_case():
    with swapped():
        program = export(
            module_of(lambda self, In, Self: In - Self), (torch.ones(1), torch.zeros(1))
        )
        assert_sound(program)
    assert program.graph_signature.user_inputs == ("in_1", "self_1")


@pytest.mark.parametrize("name", [n for n in compat.__all__ if callable(getattr(utils, n, None))])
def test_the_parameters_are_torchs(name):
    def parameters(helpers):
        found = inspect.signature(getattr(helpers, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name != "recompile"]

    assert parameters(compat) == parameters(utils)


def test_the_prefixes_are_torchs():
    assert compat.placeholder_prefixes == utils.placeholder_prefixes
