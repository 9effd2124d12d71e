"""Making small programs, and asserting that a program is sound."""

import io
from contextlib import contextmanager

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tests.support.types import TypeChecker, sizes_of, type_text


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


def assert_sound(program, like=None, atol=1e-4, *, same_outputs=True):
    """The program validates, records true types, and agrees with its decomposition and saved copy.

    With `like`, it also has that program's calling convention, ranges, guards and recorded types
    of inputs, and of outputs too unless `same_outputs` is false. It need not decompose or load
    where torch cannot do that with `like`. The program's state, its example inputs and the RNG
    are left as they were.
    """
    program.validate()
    _assert_dims_are_dynamic(program)
    if like is not None:
        assert program.call_spec.in_spec == like.call_spec.in_spec
        assert program.call_spec.out_spec == like.call_spec.out_spec
        assert _input_ranges(program) == _input_ranges(like)
        assert sorted(program._guards_code) == sorted(like._guards_code)
        assert input_types(program) == input_types(like)
        assert not same_outputs or output_types(program) == output_types(like)
    expected = _run_on_example(program, program.example_inputs)
    if program.example_inputs is not None:
        assert_true_types(program, *program.example_inputs)
    for convert in (torch.export.ExportedProgram.run_decompositions, reloaded):
        try:
            _assert_survives(convert, program, expected, atol)
        except Exception:
            if like is None or _survives(convert, like, atol):
                raise


def _assert_survives(convert, program, expected, atol):
    actual = _run_on_example(convert(program), program.example_inputs)
    assert_same(actual, expected, rtol=1e-3, atol=atol)


def _survives(convert, program, atol):
    expected = _run_on_example(program, program.example_inputs)
    try:
        _assert_survives(convert, program, expected, atol)
    except Exception:
        return False
    return True


def _run_on_example(program, example):
    module = program.module()
    if example is None:
        return None
    args, kwargs = _cloned(example)
    with leaving_as_it_was(program):
        return _cloned(module(*args, **kwargs))


@contextmanager
def leaving_as_it_was(program):
    """Put back the program's state and the RNG after running it."""
    state = [*program.state_dict.values(), *program.constants.values()]
    before = [(t, t.detach().clone()) for t in state if isinstance(t, torch.Tensor)]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            yield
        finally:
            for tensor, value in before:
                if not torch.equal(tensor, value):
                    tensor.copy_(value)


def _cloned(values):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def _input_ranges(program):
    """Ranges of sizes that come from inputs; unbacked ones may leave with dead code."""
    ranges = {str(size): bounds for size, bounds in program.range_constraints.items()}
    return {size: bounds for size, bounds in ranges.items() if "u" not in size}


def _assert_dims_are_dynamic(program):
    """No size of an input has been found to be a constant since it was traced."""
    for value in _user_inputs(program):
        for size in sizes_of(value):
            if isinstance(size, torch.SymInt) and size.node._expr in program.range_constraints:
                bounds = program.range_constraints[size.node._expr]
                assert size.node.expr.free_symbols or bounds.is_singleton(), "a dim became static"


def input_types(program):
    return [type_text(value) for value in _user_inputs(program)]


def output_types(program):
    specs = program.graph_signature.output_specs
    pairs = zip(program.graph.output_node().args[0], specs, strict=True)
    results = [result for result, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
    return [type_text(r.meta.get("val") if isinstance(r, fx.Node) else r) for r in results]


def _user_inputs(program):
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def assert_true_types(program, args, kwargs=None):
    """In this call, each node of the top graph gives the dtype and shape that it has recorded."""
    names = program.call_spec.in_spec.child(1).context
    inputs = iter(pytree.tree_leaves(_cloned((args, [kwargs[name] for name in names]))))
    held = {**program.state_dict, **program.constants}
    operands = [
        next(inputs) if spec.kind is InputKind.USER_INPUT else held.get(spec.target, torch.empty(0))
        for spec in program.graph_signature.input_specs
    ]
    with leaving_as_it_was(program):
        TypeChecker(program.graph_module).run(*operands, enable_io_processing=False)
