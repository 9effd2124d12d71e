"""How `part-1.pickle` and `values-1.pickle` were made, with exportkit 3d85a92 and torch 2.13.

They stand for files that users have saved, so never write them again: add new ones.
"""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from exportkit._debug.draft.result import Frame
from torch import fx, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek

FOLDER = Path(__file__).parent
sys.modules["stored_library"] = sys.modules[__name__]
__name__ = "stored_library"


@ek.register_dataclass(static=["mode"])
@dataclass
class Pair:
    first: torch.Tensor
    mode: str = "fast"


class Mixed(nn.Module):
    def forward(self, x, y, same, extra, steps, flag=True):
        x = x[:2].sum() / x[:2].shape[0]
        return x + y.view(-1, 4).sum() + same.sum() + extra["pair"].first * steps


layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
for weight in layers.parameters():
    nn.init.ones_(weight)
split = ek.split_sequential(fx.symbolic_trace(layers), lambda node: True)
(FOLDER / "part-1.pickle").write_bytes(pickle.dumps(split))

y = torch.ones(8)
program = torch.export.export(
    Mixed(),
    (torch.ones(3), y, y, {"pair": Pair(torch.ones(6))}, 5),
    {"flag": True},
    dynamic_shapes=[
        {0: (rows := Dim("rows", min=1, max=8))},
        {0: Dim.DYNAMIC},
        {0: Dim.DYNAMIC},
        {"pair": [{0: 2 * rows}]},
        Dim.DYNAMIC,
        None,
    ],
)
contract = ek.InputContract.from_program(program)
try:
    contract.check(torch.ones(9), y, y, {"pair": Pair(torch.ones(18))}, 5, flag=True)
except ek.InputError as error:
    refusal = error
verdict = ek.verify(Mixed(), program, max_size=8)
place = {"filename": "model.py", "lineno": 3, "function": "forward", "source": "x.tolist()"}
finding = ek.Finding(
    kind="untraceable",
    message="Tracing stopped.",
    fix="Keep the values in a tensor.",
    count=1,
    stack=(Frame(**place),),
    shapes={"x": "f32[2]"},
    **place,
)
values = {
    "contract": contract,
    "inputs": dict(contract.inputs),
    "dims": dict(contract.dims),
    "object": ek.ObjectSpec("stored_library.Queue"),
    "error": refusal,
    "verdict": verdict,
    "finding": finding,
    "draft": ek.DraftResult(program=None, findings=(finding,), dynamic_shapes=None),
    "structure": pytree.tree_structure(Pair(y)),
}
texts = {name: str(value) for name, value in values.items()}
(FOLDER / "values-1.pickle").write_bytes(pickle.dumps((values, texts)))
