"""Running a partitioned program with compiled parts in the place of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._contract.contract import InputContract
from exportkit._errors import GraphError
from exportkit._partition.parts.graphs import part_number
from exportkit._program.rebuild import copy_program
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._runtime.guards.api import Checked, guard
from exportkit._tensors.strides import axis_order, expanded_axes, in_order
from exportkit._text import counted, type_of
from exportkit._torch.operators import higher_order_name


def link_parts(
    program: ExportedProgram,
    parts: Sequence[ExportedProgram],
    compiled: Sequence[Callable[..., Any]],
) -> Checked:
    """A callable that runs `program`, and calls `compiled[i]` where that has `parts[i]`."""
    copy = copy_program(program)
    copy_mutated_state_(copy)
    module = copy.module(check_guards=False)
    vars(module)["validate_inputs"] = False  # The guard checks the calls.
    calls = sorted(filter(_is_part_call, module.graph.nodes), key=_number_of)
    if len(calls) < len(parts):
        raise GraphError(
            f"the program calls {counted(len(calls), 'part')}, but there are {len(parts)}. Use "
            "the program and the parts of one partition, with no pass in between."
        )
    for index, call in enumerate(calls[len(calls) - len(parts) :]):
        body, *operands = call.args
        inputs = operands[len(operands) - len(parts[index].graph_signature.user_inputs) :]
        name = body.target
        module.add_module(name, _CompiledPart(index, compiled[index], parts[index]))
        with module.graph.inserting_before(call):
            call.replace_all_uses_with(module.graph.call_module(name, tuple(inputs)))
        module.graph.erase_node(call)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    module.recompile()
    return guard(module, InputContract.from_program(program))


def _is_part_call(node: Node) -> bool:
    return higher_order_name(node.target) == "wrap" and _number_of(node) >= 0


def _number_of(call: Node) -> int:
    return part_number(str(call.all_input_nodes[0].target))


class _CompiledPart(nn.Module):
    """Calls a compiled part, and lays out its results in memory as the part itself would.

    A later `view` is valid only for those layouts, and most runtimes return contiguous tensors.
    """

    def __init__(self, index: int, run: Callable[..., Any], part: ExportedProgram) -> None:
        super().__init__()
        values = [node.meta["val"] for node in part.graph.output_node().args[0]]
        self._index, self._run = index, run
        self._layouts = [(axis_order(value), expanded_axes(value)) for value in values]

    def forward(self, *inputs: Any) -> list[torch.Tensor]:
        results = self._run(*inputs)
        is_sequence = isinstance(results, tuple | list) and all(map(torch.is_tensor, results))
        if not is_sequence or len(results) != len(self._layouts):
            items = results if isinstance(results, tuple | list) else None
            found = type_of(results) if items is None else f"({', '.join(map(type_of, items))})"
            raise TypeError(
                f"compiled[{self._index}] must return a tuple of "
                f"{counted(len(self._layouts), 'tensor')}, as its part does, but returned {found}"
            )
        return [_laid_out(x, *layout) for x, layout in zip(results, self._layouts, strict=True)]


def _laid_out(
    tensor: torch.Tensor, order: tuple[int, ...] | None, expanded: Sequence[int]
) -> torch.Tensor:
    if not expanded or not tensor.numel():
        return in_order(tensor, order)
    shape = tensor.shape
    for axis in expanded:
        tensor = tensor.narrow(axis, 0, 1)
    # A copy also sets the strides of the axes of size 1, which `contiguous` would leave.
    layout = order or tuple(range(len(shape)))
    dense = torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor).expand(shape)
