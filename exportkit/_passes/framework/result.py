"""What every pass does before and after its own work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.export import ExportedProgram

from exportkit._program.rebuild import copy_program
from exportkit._program.signature import finish_edit_
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._torch.shapes.fake import unset_fake_temporarily


@contextmanager
def pass_result(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """Yield a copy to edit. Afterwards its signature is repaired and its mutated state copied."""
    with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
        result = copy_program(program)
        yield result
        finish_edit_(result)
        copy_mutated_state_(result)
