"""What every pass does before and after its own work."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch.export import ExportedProgram

from exportkit._program.rebuild import copy_program
from exportkit._program.signature import finish_edit_
from exportkit._program.state import memory_of, state_specs, value_of
from exportkit._tensors.copy import TensorCopier
from exportkit._torch.fake import unset_fake_temporarily
from exportkit._torch.storage import storage_key


@contextmanager
def pass_result(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """Yield a copy to edit. Afterwards its signature is repaired and its mutated state copied."""
    with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
        result = copy_program(program)
        yield result
        finish_edit_(result)
        _copy_mutated_state_(result)


def _copy_mutated_state_(program: ExportedProgram) -> None:
    """Give the program its own copy of what it writes, and of all that is tied to that."""
    memory = memory_of(program)
    specs = state_specs(program).items()
    written = [value_of(program, spec) for node, spec in specs if memory.is_written(node)]
    storages = set(map(storage_key, written))
    copy_tensor, memo = TensorCopier(), dict[int, object]()
    for held in (program.state_dict, program.constants):
        for name, value in list(held.items()):
            if storage_key(value) not in storages:
                continue
            if isinstance(value, torch.Tensor):
                held[name] = copy_tensor(value)
            else:
                # An object that cannot be copied, such as a process group, is meant to be shared.
                with suppress(TypeError, RuntimeError):
                    held[name] = copy.deepcopy(value, memo)
