"""How the pickles in this folder were made, with exportkit 3d85a92 and torch 2.13.

They stand for files that users have saved, so never write them again: add new ones.
"""

import pickle
from pathlib import Path

import torch
from torch import nn

import exportkit as ek

FOLDER = Path(__file__).parent


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        self.layers[0].load_state_dict({"weight": torch.eye(2) * 2, "bias": torch.ones(2)})
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x, seen):
        self.calls.add_(1)
        seen.add_(x)
        return {"y": self.layers(x) * self.calls}


class Total(nn.Module):
    def forward(self, x):
        total = torch.zeros(2)
        total += x
        return total * 1


axes = {0: torch.export.Dim("rows", min=1, max=8)}
program = ek.export(Counter(), (torch.ones(3, 2), torch.ones(3, 2)), dynamic_shapes=[axes, axes])
contract = ek.InputContract.from_program(program, ignore=["device"])
(FOLDER / "contract-1.pickle").write_bytes(pickle.dumps(contract))
(FOLDER / "module-1.pickle").write_bytes(pickle.dumps(ek.checked_module(program)))
torch.save(ek.checked_module(program.run_decompositions()), FOLDER / "module-1.pt")
torch.save(ek.checked_module(ek.export(Total(), (torch.ones(2),))), FOLDER / "total-1.pt")

layers = [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.ReLU()) for _ in range(3)]
for weight in nn.Sequential(*layers).parameters():
    nn.init.ones_(weight)
repeated = ek.deduplicate_subgraphs(ek.export(nn.Sequential(*layers), (torch.ones(4, 3),)))
torch.save(ek.checked_module(repeated), FOLDER / "repeated-1.pt")
