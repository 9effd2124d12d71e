from pathlib import Path

import pytest
import torch
from torch._library import opaque_object
from torch._opaque_base import OpaqueBase
from torch.export import export

import exportkit as ek
from exportkit._torch.objects import KEEPS_PYTHON_OBJECT_NAMES
from tests.support.programs import assert_same, assert_sound, module_of

TORCHBIND = Path(torch.__file__).parent / "lib" / "libtorchbind_test.so"


class Gain(OpaqueBase):
    def __init__(self, factor):
        self.factor = factor


opaque_object.register_opaque_type(Gain, typ="reference")
SCHEMA = f"({opaque_object.get_opaque_type_name(Gain)} gain, Tensor x) -> Tensor"
torch.library.define("state_tests::amplify", SCHEMA)
torch.library.impl("state_tests::amplify", "CPU", lambda gain, x: x * gain.factor)
torch.library.register_fake("state_tests::amplify", lambda gain, x: torch.empty_like(x))


@pytest.fixture
def program():
    model = module_of(lambda self, x: torch.ops.state_tests.amplify(self.gain, x), gain=Gain(2))
    return export(model, (torch.ones(2),))


def test_an_object_is_found_and_replaced(program):
    (state,) = ek.named_state(program).values()
    assert (state.kind, state.value.factor, state.mutated) == ("object", 2, True)
    before = ek.copy_program(program)
    ek.set_state_(program, state.name, Gain(3))
    assert_sound(program, like=before)
    assert_same(program.module()(torch.ones(2)), torch.full((2,), 3.0))
    with pytest.raises(ek.GraphError, match="Gain, but the new value is f32"):
        ek.set_state_(program, state.name, torch.ones(2))


def test_a_stage_has_its_own_copy_of_an_object(program):
    (stage,) = ek.split_program(program, [])
    assert_sound(stage, like=program)
    (state,) = ek.named_state(program).values()
    state.value.factor = 5
    assert_same(stage.module()(torch.ones(2)), torch.full((2,), 2.0))


def test_freeze_copies_an_object():
    model = module_of(lambda self, x: torch.ops.state_tests.amplify(self.gain, x), gain=Gain(2))
    program = torch.export.export(model, (torch.ones(2),))
    frozen = ek.freeze(program)
    model.gain.factor = 3
    assert frozen.module()(torch.ones(2)).tolist() == [2, 2]


class Counter(OpaqueBase):
    count = 0

    def scale(self, x):
        self.count += 1
        return x * self.count


opaque_object.register_opaque_type(Counter, typ="reference")
SCHEMA = f"({opaque_object.get_opaque_type_name(Counter)} counter, Tensor x) -> Tensor"
torch.library.define("verify_tests::scale", SCHEMA)
torch.library.impl("verify_tests::scale", "CPU", Counter.scale)
torch.library.register_fake("verify_tests::scale", lambda counter, x: torch.empty_like(x))


def test_verify_leaves_an_object_as_it_began():
    def forward(self, x):
        return torch.ops.verify_tests.scale(self.counter, x)

    counter = Counter()
    model = module_of(forward, counter=counter)
    assert ek.verify(model, export(model, (torch.randn(4),))).ok
    assert model.counter is counter
    assert counter.count == 0


@pytest.mark.skipif(KEEPS_PYTHON_OBJECT_NAMES, reason="this torch can add it")
def test_a_python_object_is_refused_where_it_would_break_decomposing(program):
    with pytest.raises(ek.GraphError, match=r"Use torch 2\.16"):
        ek.add_state_(program, "stage.gain", Gain(5), kind="object")


@pytest.mark.skipif(not KEEPS_PYTHON_OBJECT_NAMES, reason="needs torch 2.16")
def test_an_object_is_added_renamed_and_removed(program):
    before = ek.copy_program(program)
    (old,) = ek.named_state(program).values()
    node = ek.add_state_(program, "stage.gain", Gain(5), kind="object")
    old.node.replace_all_uses_with(node)
    ek.remove_state_(program, old.name)
    assert node.name == "obj_stage_gain"
    ek.name_placeholders_(program, {node.name: "gain"})
    assert_sound(program, like=before)
    assert_same(program.module()(torch.ones(2)), torch.full((2,), 5.0))


def test_an_object_that_torch_cannot_trace_is_refused(program):
    packed = torch.ops.quantized.linear_prepack_fp16(torch.ones(2, 2))
    with pytest.raises(ek.GraphError, match="LinearPackedParamsBase an __obj_flatten__"):
        ek.add_state_(program, "packed", packed, kind="object")


@pytest.mark.skipif(not TORCHBIND.exists(), reason="this torch ships no sample TorchBind class")
def test_a_torchbind_object_is_added_renamed_and_removed():
    from torch.testing._internal.torchbind_impls import register_fake_classes

    torch.ops.load_library(TORCHBIND)
    register_fake_classes()
    make = torch.classes._TorchScriptTesting._Foo
    model = module_of(lambda self, x: self.foo.add_tensor(x), foo=make(1, 1))
    program = export(model, (torch.ones(2),))
    before = ek.copy_program(program)
    node = ek.add_state_(program, "stage.foo", make(2, 3), kind="object")
    ek.named_state(program)["foo"].node.replace_all_uses_with(node)
    ek.remove_state_(program, "foo")
    assert node.name == "obj_stage_foo"
    ek.name_placeholders_(program, {node.name: "foo"})
    assert_sound(program, like=before)
    assert_same(program.module()(torch.ones(2)), torch.full((2,), 5.0))
