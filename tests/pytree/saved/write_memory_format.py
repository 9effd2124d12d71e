"""How `memory_format.pt2` was made, with exportkit 3d85a92 and torch 2.13. Never write it again."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import exportkit as ek

sys.modules["old_library"] = sys.modules[__name__]
__name__ = "old_library"


@ek.register_dataclass
@dataclass
class Image:
    pixels: torch.Tensor
    order: torch.memory_format


class Arrange(torch.nn.Module):
    def forward(self, image):
        return image.pixels.clone(memory_format=image.order)


program = ek.export(Arrange(), (Image(torch.ones(1, 2, 2, 2), torch.channels_last),))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # It holds this machine's paths.
torch.export.save(program, Path(__file__).with_name("memory_format.pt2"))
