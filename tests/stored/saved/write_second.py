"""How the files with a 2 in their names were made, with exportkit 0.2.0 and torch 2.13.

They stand for files that users have saved, so never write them again: add new ones.
"""

import enum
import pickle
import sys
from pathlib import Path

import onnx
import torch
from torch import fx, nn

import exportkit as ek

FOLDER = Path(__file__).parent
sys.modules["stored_library"] = sys.modules[__name__]
__name__ = "stored_library"


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


class Signed(nn.Module):
    def forward(self, x, sign, scale=2):
        return x * sign.value * scale, "done"


class Appending(nn.Module):
    def forward(self, x, cache=None):
        return x if cache is None else torch.cat([cache, x])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(10.0).view(5, 2))
        self.head = nn.Linear(2, 5, bias=False)
        self.head.weight = self.table.weight
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, ids):
        self.calls.add_(1)
        with torch.autocast("cpu"):
            return self.head(self.table(ids)), torch.rand(2)


def without_paths(program):
    """Stack traces hold the paths of the machine."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    return program


signed = without_paths(ek.export(Signed(), (torch.ones(2), Sign.MINUS, 2)))
torch.export.save(signed, FOLDER / "notes-2.pt2")

with ek.observe(model := Appending()) as seen:
    for size in (2, 3):
        model(torch.ones(size + 1), model(torch.ones(size)))
appending = without_paths(seen.export())
torch.export.save(appending, FOLDER / "cache-2.pt2")

lookup = without_paths(ek.export(Lookup(), (torch.tensor([1, 2]),), dynamic_shapes=["seq"]))
torch.save(ek.checked_module(lookup), FOLDER / "module-2.pt")

layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
for weight in layers.parameters():
    nn.init.ones_(weight)
program = without_paths(ek.export(layers, (torch.ones(3, 2),), dynamic_shapes=["rows _"]))
contract = ek.InputContract.from_program(program)
narrow = contract.restrict(dims={"rows": (1, 4)})
torch.export.save(program, FOLDER / "embedded-2.pt2")
narrow.embed(FOLDER / "embedded-2.pt2")
proto = torch.onnx.export(program).model_proto
for item in (proto.graph, *proto.graph.node):
    del item.metadata_props[:]
onnx.save(proto, FOLDER / "embedded-2.onnx")
narrow.embed(FOLDER / "embedded-2.onnx")

other = ek.copy_program(program)
ek.set_state_(other, "2.bias", torch.zeros(1))
limited = ek.InputContract.from_program(lookup, values=True)
try:
    ek.checked_module(lookup)(torch.tensor([5]))
except ek.InputError as error:
    refusal = error
values = {
    "contract": limited.restrict(conditions=["seq % 2 == 0"]),
    "shorthand": ek.InputContract.from_program(appending),
    "error": refusal,
    "diff": ek.diff(contract, narrow),
    "comparison": ek.compare(program, other),
    "summary": ek.summarize(program),
    "unsupported": ek.partition(program, lambda node: node.name != "relu").unsupported,
    "verdict": ek.verify(layers, other, contract=narrow),
    "parts": ek.split_sequential(fx.symbolic_trace(layers), lambda node: True),
    "packed": ek.checked_module(program, narrow, prepack=True).double(),
}
(FOLDER / "values-2.pickle").write_bytes(pickle.dumps(values))
