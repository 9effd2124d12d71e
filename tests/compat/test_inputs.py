import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch._export import utils
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from exportkit import compat
from tests.compat.support import both, outcome
from tests.support.programs import assert_sound, module_of, reloaded
from tests.support.properties import examples


def check(helpers, program, *args, **kwargs):
    flat = pytree.tree_leaves_with_path((args, kwargs))
    nodes = program.graph.find_nodes(op="placeholder")
    return helpers._check_input_constraints_for_graph(nodes, flat, program.range_constraints)


@pytest.fixture(scope="module")
def programs():
    """The sizes are `n`, `n + 1`, `2*d`, any size, and 2; then a dynamic int."""
    n, d = Dim("n", min=3, max=6), Dim("d", max=3)
    model = module_of(lambda self, x, y, k: x.sum() + y.sum() + k)
    shapes = [(n, n + 1), (2 * d, Dim.DYNAMIC, None), Dim.DYNAMIC]
    program = export(model, (torch.ones(4, 5), torch.ones(4, 3, 2), 3), dynamic_shapes=shapes)
    assert_sound(program)
    return program, reloaded(program)


@examples(200)
@given(st.dictionaries(st.integers(0, 5), st.integers(0, 8), max_size=2), st.integers(2, 7))
def test_sizes_get_torchs_verdict(programs, changes, n):
    sizes = [changes.get(index, size) for index, size in enumerate([n, n + 1, 4, 3, 2, 3])]
    assume(sizes[2])  # torch refuses a derived size of 0, though its range allows that.
    args = torch.empty(sizes[:2]), torch.empty(sizes[2:5]), sizes[5]
    for program in programs:
        assert outcome(check, compat, program, *args) is outcome(check, utils, program, *args)


def test_the_message_names_every_size(programs):
    with pytest.raises(RuntimeError) as error:
        check(compat, programs[0], torch.empty(4, 6), y=torch.empty(4, 3, 1), k=3)
    first, second = str(error.value).splitlines()
    assert first.startswith("args[0].shape[1] is 6, but")
    assert second == "kwargs['y'].shape[2] is 1, but the program was exported with 2"


@both
def test_an_empty_list_for_the_ranges(programs, helpers):
    program = SimpleNamespace(graph=programs[0].graph, range_constraints=[])
    args = torch.empty(70, 71), torch.empty(40, 3, 2)
    assert outcome(check, helpers, program, *args, 3) is None
    assert outcome(check, helpers, program, *reversed(args), 3) is RuntimeError


EXAMPLE = (torch.ones(2), 1, True, math.nan, "a", None)
VALUES = [
    *EXAMPLE,
    1.0,
    2,
    "b",
    [],
    torch.ones(2, 1),
    torch.ones(2, dtype=torch.int8, device="meta"),
]


def test_types_ranks_and_constants_get_torchs_verdict():
    program = export(module_of(lambda self, x, *constants: x + 1), EXAMPLE)
    assert_sound(program)
    for index in range(len(EXAMPLE)):
        for value in VALUES:
            args = (*EXAMPLE[:index], value, *EXAMPLE[index + 1 :])
            assert outcome(check, compat, program, *args) is outcome(check, utils, program, *args)


def test_a_size_that_is_a_product_of_others():
    model = module_of(lambda self, x, z: x.flatten() + z)
    shapes = [(Dim.DYNAMIC, Dim.DYNAMIC), (Dim.DYNAMIC,)]
    program = export(model, (torch.ones(2, 3), torch.ones(6)), dynamic_shapes=shapes)
    assert_sound(program)
    for rows, columns in [(1, 1), (4, 5)]:
        check(compat, program, torch.ones(rows, columns), torch.ones(rows * columns))
    with pytest.raises(RuntimeError, match=r"args\[1\].shape\[0\] is 21"):
        check(compat, program, torch.ones(4, 5), torch.ones(21))


def test_symbolic_sizes_are_left_alone_and_the_rest_are_checked(programs):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x, k = mode.from_tensor(torch.empty(50, 70)), mode.shape_env.create_unbacked_symint()
    check(compat, programs[0], x, torch.empty(4, 3, 2), k)
    with pytest.raises(RuntimeError, match=r"args\[1\].shape\[2\] is 1"):
        check(compat, programs[0], x, mode.from_tensor(torch.empty(40, 30, 1)), k)
    assert not mode.shape_env.guards
