"""Wrote format_2.pt2. Do not run it again: the file stands for what users have saved."""

from pathlib import Path

import torch

import exportkit as ek

Batch = ek.register_class(type("Batch", (dict,), {"__module__": "old_library"}), ignore=["id"])


class Model(torch.nn.Module):
    def forward(self, batch):
        batch["ids"] = batch["ids"] * 2
        return batch, "cat"


example = Batch(ids=torch.ones(2), id=1)
example.kind = Batch
program = ek.export(Model(), (example,), dynamic_shapes={"batch": "rows"})
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, Path(__file__).with_name("format_2.pt2"))
