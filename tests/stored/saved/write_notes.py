"""How `notes-1.pt2` was made, with exportkit 3d85a92 and torch 2.13. Never write it again."""

from pathlib import Path

import torch

import exportkit as ek


class Shift(torch.nn.Module):
    def forward(self, x, by):
        return x + by


# `by` is given by keyword, so only a note says that the model also takes it by position.
shapes = {"x": {0: torch.export.Dim("rows", min=1, max=8)}, "by": None}
program = ek.export(Shift(), (torch.ones(3, 2),), {"by": torch.ones(2)}, dynamic_shapes=shapes)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # It holds this machine's paths.
torch.export.save(program, Path(__file__).with_name("notes-1.pt2"))
