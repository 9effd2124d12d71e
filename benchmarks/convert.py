"""Converting and checking a request from lists, beside `torch.tensor` alone."""

import timeit

import torch
from torch.export import Dim

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict


class Masked(torch.nn.Embedding):
    def forward(self, ids, mask):
        return super().forward(ids) * mask.unsqueeze(-1)


def main():
    ids, mask = torch.randint(30_000, (8, 128)), torch.ones(8, 128, dtype=torch.int64)
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=1, max=512)}
    program = ek.export(Masked(30_000, 2), (ids, mask), dynamic_shapes=[axes, axes])
    contract = ek.InputContract.from_program(program).restrict(values={"mask": (0, 1)})
    names = {
        "contract": contract,
        "torch": torch,
        "request": {"ids": ids.tolist(), "mask": mask.tolist()},
    }
    # The first call imports and generates code, and would be taken for the time of every call.
    contract.convert(names["request"])
    statements = ("contract.convert(request)", "[torch.tensor(x) for x in request.values()]")
    ours, theirs = interleaved({x: timeit.Timer(x, globals=names) for x in statements}).values()
    row = duration(ours), duration(theirs), f"{ours / theirs:.2f}x, {verdict(ours <= theirs)}"
    table("Converting 8 by 128 ids and a mask", ("convert", "torch.tensor", "As long as"), [row])
