"""`draft_export` as a whole: many problems at once, where it stops, and what it leaves behind."""

import logging
import random
import runpy
import tempfile

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import exportkit as ek
from exportkit._torch.shapes.symbols import data_values
from exportkit._torch.tracing import real_tracing
from tests.draft.support import FIRST_LINE, model_of, new_op, option, pasted, with_fixes
from tests.support.programs import assert_same, assert_sound, module_of
from tests.support.properties import examples

UNARY = "(Tensor x) -> Tensor"
BATCH = {"x": {0: Dim("batch")}}


def line_of(kind, number):
    """One line with one problem. Each guard is tighter than those before it."""
    match kind:
        case "data_dependent":
            return "x = x + 1 if x.abs().sum() > 0 else x - 1"
        case "guard_added":
            return f"x = x * 2 if x.shape[0] < {50 - number} else x"
        case "missing_fake_kernel":
            return f"x = {new_op(UNARY, lambda x: x.sin())}(x)"
        case "mismatched_fake_kernel":
            return f"x = {new_op(UNARY, lambda x: x.cos(), lambda x: x.long())}(x)"
        case "untraceable":
            return "x = torch.from_numpy(x.numpy())"
    return "x = x.tanh()"


KINDS = ["data_dependent", "guard_added", "missing_fake_kernel", "mismatched_fake_kernel"]


@examples(10)
@given(st.lists(st.tuples(st.sampled_from([*KINDS, None]), st.integers(1, 3))), st.booleans())
def test_each_problem_is_reported_once_at_its_line(problems, stops):
    problems = problems[:5] + [("untraceable", 1)] * stops
    lines, expected = [], []
    for kind, turns in problems:
        lines += [f"for _ in range({turns}):", f"    {line_of(kind, len(lines))}"]
        if kind:  # Once a guard is known to hold, later turns need nothing new.
            expected.append((kind, FIRST_LINE + len(lines) - 1, 1 if "guard" in kind else turns))
    model, x = model_of("\n".join([*lines, "return x + 1"])), torch.rand(4, 3)
    result = ek.draft_export(model, (x,), dynamic_shapes=BATCH)
    assert [(f.kind, f.lineno, f.count) for f in result.findings] == expected
    assert {f.filename for f in result.findings} <= {str(model.path)}
    assert result.ok == (not expected)
    if stops:
        assert result.program is None
    else:
        assert_same(result.program.module()(x), model(x))


def test_all_fixes_together_give_a_clean_export():
    model = model_of("\n".join([*(line_of(kind, 0) for kind in KINDS), "return x"]))
    x = torch.rand(4, 3)
    result = ek.draft_export(model, (x,), dynamic_shapes=BATCH)
    assert [finding.kind for finding in result.findings] == KINDS
    branch, _, missing, mismatched = result.findings
    pasted(missing.fix)
    pasted(mismatched.fix)
    fixed = with_fixes(model, [option(branch, "both branches")])
    program = torch.export.export(fixed, (x,), dynamic_shapes=result.dynamic_shapes)
    for other in (torch.rand(9, 3), torch.zeros(2, 3)):
        assert_same(program.module()(other), model(other))
    assert_sound(result.program)


def test_a_draft_does_not_depend_on_earlier_ones():
    class Helper:
        table = None

    def forward(self, x):
        if self.helper.table is None:  # A trace must not leave its fake tensor in here.
            self.helper.table = torch.arange(3.0)
        return x + self.helper.table if x.sum() > 0 else x

    model = module_of(forward, helper=Helper())
    first, second = (ek.draft_export(model, (torch.ones(3),)) for _ in range(2))
    assert first.program and second.program and first.findings == second.findings


def test_clean_model_gives_the_program_of_a_plain_export():
    call = torch.nn.TransformerEncoderLayer(4, 2, 4), (torch.randn(3, 2, 4),)
    result = ek.draft_export(*call)
    assert result.ok
    assert str(result.program) == str(ek.export(*call))


@pytest.mark.long
def test_mixture_of_experts_routing():
    config = hf.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        num_local_experts=4,
    )
    model = hf.AutoModel.from_config(config, experts_implementation="eager").eval()
    example = {"input_ids": torch.randint(32, (2, 7)), "use_cache": False}
    result = ek.draft_export(model, (), example)
    assert {(f.kind, f.filename) for f in result.findings} == {
        ("data_dependent", hf.models.mixtral.modeling_mixtral.__file__)
    }
    assert any("for expert_idx in" in f.source and f.count == 2 for f in result.findings)
    assert_same(result.program.module()(**example), model(**example))


@pytest.mark.parametrize(
    ("body", "cause", "advice"),
    [
        ("return torch.from_numpy(x.numpy())", ".numpy() is not supported", "custom_op"),
        ("raise KeyError('mode')", "KeyError: 'mode'", "Run the model eagerly"),
        ("return x[x.long() + 9]", "out of bounds", "until it runs eagerly"),
        ("return torch.nn.functional.one_hot(x.long())", "unbacked", "num_classes"),
        ("torch._check(x.argmax().item() > 7)", "false on the example", "mend it"),
        ("return x[x > 0] + x[x.cumsum(0) > 1]", "false on the example", "broadcasts"),
    ],
)
def test_untraceable(body, cause, advice):
    result = ek.draft_export(model_of(body), (torch.ones(2),))
    (finding,) = result.findings
    assert (result.program, result.ok) == (None, False)
    assert (finding.kind, finding.lineno, finding.source) == ("untraceable", FIRST_LINE, body)
    assert cause in finding.message
    assert advice in finding.fix


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    return torch.from_numpy(x.numpy()) * 2\nexcept RuntimeError:\n    return x + 0",
        "return x * 2 if isinstance(x.argmax().item(), int) else x + 0",
    ],
)
def test_trace_that_goes_wrong_with_no_error_gives_no_program(body):
    result = ek.draft_export(model_of(body), (torch.ones(2),))
    (finding,) = result.findings
    assert (result.program, finding.kind, finding.lineno) == (None, "untraceable", FIRST_LINE - 1)
    assert "it is 1, not 2" in finding.message


@pytest.mark.parametrize(
    "body",
    [
        "return x + torch.randn(2)",
        "import os\nreturn x + int.from_bytes(os.urandom(2), 'big')",
        "return x + 1 if torch.compiler.is_exporting() else (x, x)",
    ],
)
def test_chance_and_code_written_for_export_are_no_findings(body):
    assert ek.draft_export(model_of(body), (torch.ones(2),)).ok


def test_a_cache_that_is_updated_and_returned_is_no_finding():
    model = model_of("cache['k'] = torch.cat([cache['k'], x])\nreturn x + 1, cache", "x, cache")
    assert ek.draft_export(model, (torch.ones(2), {"k": torch.ones(3)})).ok


def test_an_ignored_field_does_not_switch_the_comparison_off():
    @ek.register_class(ignore=["log"])
    class Logged:
        def __init__(self, x, log):
            self.x, self.log = x, log

    body = "b.log.info('hi')\nreturn b.x * 2 if isinstance(b.x.argmax().item(), int) else b.x + 0"
    result = ek.draft_export(model_of(body, "b"), (Logged(torch.ones(2), logging.getLogger()),))
    assert result.program is None and "it is 1, not 2" in result.findings[0].message


def test_weights_on_the_meta_device_need_no_values():
    model = torch.nn.Linear(2, 2, device="meta")
    assert ek.draft_export(model, (torch.ones(3, 2, device="meta"),)).ok


def test_mistakes_in_the_call_are_errors():
    model, x = model_of("return x + 1"), torch.ones(4)
    with pytest.raises(ek.InputError, match="there is no 'y'"):
        ek.draft_export(model, (x,), dynamic_shapes={"y": None})
    with pytest.raises(ek.InputError):
        ek.draft_export(model, (x,), dynamic_shapes={"x": {0: Dim("n", max=3)}})
    with pytest.raises(ek.UnsupportedError, match="strict"):
        ek.draft_export(model, (x,), strict=True)
    with pytest.raises(TypeError, match="no_such_option"):
        ek.draft_export(model, (x,), no_such_option=True)


def global_state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        {id(handler) for logger in loggers for handler in getattr(logger, "handlers", ())},
        torch._functorch.config.get_config_copy(),
        torch._export.non_strict_utils.FakeTensorMode,
        torch.overrides._get_current_function_mode_stack(),
        torch.is_grad_enabled(),
    )


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_leaves_nothing_behind(ending, tmp_path, monkeypatch, capfd):
    def forward(self, x):
        x.add_(torch.rand(4, 3, generator=generator) + random.random() + np.random.rand())
        self.log.append(x)
        self.last = x
        self.calls += 1
        y = torch.nn.functional.dropout(self.norm(x), 0.5)
        y = y + 1 if x.sum() > 0 and x.shape[0] < 9 else y
        if ending:
            raise ending
        return y

    # torch imports things on first use.
    ek.draft_export(model_of("return x + 1"), (torch.ones(2),))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log, generator, x = [], torch.Generator(), torch.ones(4, 3)
    model = module_of(
        forward, norm=torch.nn.BatchNorm1d(3), log=log, calls=torch.nn.Buffer(torch.zeros(()))
    )
    buffers = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()}
    before, attributes, seed = global_state(), dict(vars(model)), generator.get_state()
    if ending is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            ek.draft_export(model, (x,), dynamic_shapes=BATCH)
    else:
        assert not ek.draft_export(model, (x,), dynamic_shapes=BATCH).ok
    assert global_state() == before
    assert torch.equal(generator.get_state(), seed)
    assert vars(model).keys() == attributes.keys()
    assert model.log is log and not log
    for name, buffer in model.named_buffers():
        assert buffer is buffers[name][0] and torch.equal(buffer, buffers[name][1])
    assert torch.equal(x, torch.ones(4, 3)) and not vars(x)
    assert not list(tmp_path.iterdir())
    assert tuple(capfd.readouterr()) == ("", "")


def test_program_keeps_no_real_values():
    program = ek.draft_export(model_of("return x * int(x.sum())"), (torch.ones(2),)).program
    mode = ek.detect_fake_mode(program)
    assert (type(mode), type(mode.shape_env)) == (FakeTensorMode, ShapeEnv)
    assert not data_values(mode.shape_env)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ShapeEnv, "guard_or_defer_runtime_assert"),
        (ShapeEnv, "_log_guard"),
        (ShapeEnv, "_log_real_tensor_propagation"),
        (ShapeEnv, "_get_user_frame"),
        (ShapeEnv, "_is_python_assert"),
        (FakeTensorMode, "_make_cache_entry"),
        (FakeTensorMode, "dispatch"),
    ],
)
def test_a_method_that_torch_renames_is_an_error(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ek.UnsupportedError, match=f"lacks: .*'{name}'"):
        runpy.run_path(real_tracing.__file__)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_generator_is_restored():
    model, x = model_of("return x + 1 if torch.rand_like(x).sum() > 0 else x"), torch.ones(2).cuda()
    before = torch.cuda.get_rng_state()
    assert not ek.draft_export(model, (x,)).ok
    assert torch.equal(torch.cuda.get_rng_state(), before)
