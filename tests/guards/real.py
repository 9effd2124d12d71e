"""A transformer and a CNN on each runtime. `make models` runs this file, as compiling is slow."""

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from tests.guards import test_aoti
from tests.guards.support import LAYOUTS
from tests.guards.test_size_one import RIGHT_AT_ONE
from tests.support import models
from tests.support.programs import assert_same, module_of


def subject(name):
    case, axes = models.build(name, layers=1), {0: Dim("batch", min=1, max=32)}
    case.model.requires_grad_(False)
    if name == "bert":
        axes[1] = Dim("seq", min=1, max=64)
    example = case.inputs(2, 7)
    program = ek.export(case.model, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    return case, program, ek.InputContract.from_program(program)


def hold_to_eager(guarded, case):
    for sizes in ((1, 1), (3, 9), (32, 64)):
        for arrange in LAYOUTS.values():
            inputs = {name: arrange(x) for name, x in case.inputs(*sizes).items()}
            result, expected = guarded(**inputs), case.model(**inputs)
            assert type(result) is type(expected)
            assert_same(result, expected, rtol=1e-3, atol=1e-4)
    with pytest.raises(ek.InputError):
        guarded(**case.inputs(33, 7))
    # torch's translation of attention to ONNX has other numbers for a row that is all padding.
    masks = {path: 1 for path in guarded.contract.inputs if "mask" in path}
    unpadded = guarded.contract.restrict(values=masks)
    assert ek.verify(case.model, guarded, contract=unpadded, rtol=1e-3).ok


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_a_real_model(name, suffix, tmp_path):
    case, program, contract = subject(name)
    path = tmp_path / f"model.{suffix}"
    if suffix == "onnx":
        torch.onnx.export(program, verbose=False).save(path)
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    contract.embed(path)
    hold_to_eager(ek.load(path), case)


def test_a_package_that_writes_nothing(tmp_path):
    test_aoti.hold_to_eager(*test_aoti.package_of(False, tmp_path))


def test_what_is_taken_at_size_one_is_right_there(tmp_path):
    model = module_of(lambda self, x: {name: op(x) for name, op in RIGHT_AT_ONE.items()})
    program = ek.export(model, (torch.ones(7, 4),), dynamic_shapes=[{0: Dim("n", min=1, max=64)}])
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/m.pt2")
    ek.InputContract.from_program(program).embed(path)
    row = torch.randn(9, 4)[4:5]
    assert_same(ek.load(path)(row), model(row), rtol=1e-4, atol=1e-5)
