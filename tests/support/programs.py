"""Making small programs, and asserting that a program is sound."""

import copy
import io

import torch
from torch.utils import _pytree as pytree


def module_of(forward, **attributes):
    """An nn.Module with this `forward(self, ...)` and these attributes."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def reloaded(program):
    """The program after stock save and load."""
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def assert_same(actual, expected, **tolerances):
    """Two nested results have one structure and close values."""
    actual_leaves, actual_structure = pytree.tree_flatten(actual)
    expected_leaves, expected_structure = pytree.tree_flatten(expected)
    assert actual_structure == expected_structure
    for got, wanted in zip(actual_leaves, expected_leaves, strict=True):
        if isinstance(wanted, torch.Tensor | float):
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
        else:
            assert got == wanted


def assert_sound(program, like=None, atol=1e-4):
    """The program validates, and its module, its decomposition and its saved copy agree.

    With `like`, it also has that program's calling convention, ranges and guards. The program's
    state, its example inputs and the RNG are left as they were.
    """
    program.validate()
    variants = [program, program.run_decompositions(), reloaded(program)]
    first, *others = (_run_on_example(variant, program.example_inputs) for variant in variants)
    for result in others:
        assert_same(result, first, rtol=1e-3, atol=atol)
    if like is not None:
        assert program.call_spec.in_spec == like.call_spec.in_spec
        assert program.call_spec.out_spec == like.call_spec.out_spec
        assert _input_ranges(program) == _input_ranges(like)
        assert len(program._guards_code) == len(like._guards_code)


def _run_on_example(program, example):
    module = program.module()
    if example is None:
        return None
    state = [*program.state_dict.values(), *program.constants.values()]
    before = [(t, t.detach().clone()) for t in state if isinstance(t, torch.Tensor)]
    args, kwargs = pytree.tree_map_only(torch.Tensor, _clone, copy.copy(example))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        result = pytree.tree_map_only(torch.Tensor, _clone, module(*args, **kwargs))
        for tensor, value in before:
            if not torch.equal(tensor, value):
                tensor.copy_(value)
    return result


def _clone(tensor):
    return tensor.detach().clone()


def _input_ranges(program):
    """Ranges of sizes that come from inputs; unbacked ones may leave with dead code."""
    ranges = {str(size): bounds for size, bounds in program.range_constraints.items()}
    return {size: bounds for size, bounds in ranges.items() if "u" not in size}
