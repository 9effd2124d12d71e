"""What can be proved about the sizes of a traced program."""

import torch
from torch.export import Dim

import exportkit as ek
from exportkit._torch.shapes.assumptions import always_holds
from tests.support.programs import module_of


def test_a_fact_follows_from_the_ranges_in_a_program_that_has_guards():
    model = module_of(lambda self, x: x + 1 if x.shape[0] != 5 else x)
    program = torch.export.export(model, (torch.ones(3),), dynamic_shapes=[[Dim.DYNAMIC(max=9)]])
    (size,) = program.range_constraints
    mode = ek.detect_fake_mode(program)
    assert always_holds(mode, size <= 9)
    assert not always_holds(mode, size <= 8)
