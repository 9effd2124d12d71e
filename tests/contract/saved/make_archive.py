"""Saves a small program with the installed torch, as `torch-VERSION.pt2` beside this script.

It needs no exportkit. Run it once with each new release of torch, and keep the file.
"""

from pathlib import Path

import torch
from torch.export import Dim


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(50, 4)
        self.positions = torch.nn.Embedding(12, 4)
        self.register_buffer("order", torch.arange(32))

    def forward(self, ids, extra, scale):
        batch, seq = ids.shape
        hidden = self.tokens(ids) + self.positions(self.order[:seq])
        if batch * seq <= 40:  # This becomes a guard.
            hidden = hidden * scale
        return {"hidden": hidden * extra["masks"][0].unsqueeze(-1), "pairs": extra["pairs"] + 1}


def exported():
    torch.manual_seed(0)
    extra = {"masks": [torch.ones(2, 3)], "pairs": torch.ones(7)}
    axes = {0: Dim.DYNAMIC(max=8), 1: Dim.DYNAMIC(max=16)}
    shapes = [axes, {"masks": [axes], "pairs": {0: 2 * Dim("half", min=2, max=5) + 1}}, None]
    example = (torch.ones(2, 3, dtype=torch.int64), extra, 0.5)
    program = torch.export.export(Model(), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of files.
    return program


if __name__ == "__main__":
    version = torch.__version__.partition("+")[0]
    torch.export.save(exported(), Path(__file__).with_name(f"torch-{version}.pt2"))
