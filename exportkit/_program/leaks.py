"""Refusing a program that holds a tensor of its own trace in the place of a value."""

import torch
from torch.export import ExportedProgram

from exportkit._errors import UnsupportedError
from exportkit._torch.shapes.fake import fake_mode_of


def refuse_leaked_constants(program: ExportedProgram) -> None:
    """For `torch.func.grad`, torch stores a fake tensor as a constant and computes with it."""
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    for name, target in program.graph_signature.inputs_to_lifted_tensor_constants.items():
        value = program.constants.get(target)
        is_wrapped = isinstance(value, torch.Tensor) and torch.func.debug_unwrap(value) is not value
        if name in read and is_wrapped and fake_mode_of(value) is not None:
            raise UnsupportedError(
                f"the program's constant {target} has no values, since torch did not record a "
                "transform such as torch.func.grad or jacrev; write the derivative out as ops, or "
                "export the graph module that torch.fx.experimental.proxy_tensor.make_fx gives"
            )
