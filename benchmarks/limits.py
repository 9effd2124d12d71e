"""The cost of checking elements, and of deriving the limits on indices."""

import timeit
from functools import partial

import torch

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict
from tests.support import models


def check_rows():
    ids = torch.randint(1000, (8, 128))
    program = ek.export(torch.nn.Embedding(1000, 2), (ids,))

    def by_hand(ids):
        if ids.min() < 0 or ids.max() > 999:
            raise ValueError

    peers = [ek.InputContract.from_program(program, values=on).check for on in (False, True)]
    timers = (timeit.Timer("f(ids)", globals={"f": f, "ids": ids}) for f in (*peers, by_hand))
    without, with_values, hand = interleaved(dict(enumerate(timers))).values()
    extra = with_values - without
    judged = f"{duration(extra)}, {verdict(extra <= 4e-6)}"
    yield duration(without), duration(with_values), judged, duration(hand), f"{extra / hand:.2f}"


def build_rows():
    for layers in (12, 48):
        program = models.build("bert", layers).export()
        peers = {"ours": partial(ek.InputContract.from_program, program), "torch": program.module}
        ours, theirs = interleaved(peers, rounds=7).values()
        share = f"{ours / theirs:.2f}, {verdict(ours <= theirs / 4)}"
        nodes = len(program.graph.nodes)
        yield layers, nodes, duration(ours), duration(ours / nodes), duration(theirs), share


def main():
    header = ("check", "values=True", "More by", "min and max by hand", "More / by hand")
    table("Checking 8 by 128 ids", header, list(check_rows()))
    header = ("Layers", "Nodes", "from_program", "Per node", "program.module()", "Share")
    table("Building the contract of a BERT", header, list(build_rows()))
