"""What freezing gains, and what it costs.

Ops are the calls in all of a program's graphs. The models are those of the tests, with random
weights; their width does not change the counts. ResNet-18 runs at batch 8, 224 by 224, without
gradients: the peers take turns, and each keeps its best of five rounds. The cost of `freeze` is
taken on a stack of blocks whose 4 MiB weight passes through 8 foldable ops, and its memory is the
peak of the live tensors that it makes.
"""

import timeit
import warnings
import weakref
from functools import partial

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict
from exportkit._graph.walk import all_nodes
from tests.support import models

# Model, layers, whether shapes are dynamic, and the share of the ops that may remain.
SHRINKING = [
    *((name, layers, False, 0.7) for name in ("bert", "llama") for layers in (2, 12)),
    ("resnet", 2, True, 0.85),
    *((name, 2, True, 0.99) for name in ("bert", "llama")),
]
SPEEDUP = 1.15
WIDTH, FOLDS, MIB = 1024, 8, 2**20


def calls(program):
    return [str(n.target) for n in all_nodes(program.graph_module) if n.op == "call_function"]


def shrinking(name, layers, dynamic, share):
    program = models.build(name, layers).export(dynamic=dynamic)
    before, after = calls(program), calls(ek.freeze(program))
    met = len(after) <= share * len(before) and not any("batch_norm" in op for op in after)
    remain = f"{len(after)} ({len(after) / len(before):.0%})"
    shapes = "dynamic" if dynamic else "static"
    return name, layers, shapes, len(before), remain, f"{share:.0%}", verdict(met)


class Pooled(nn.Module):
    """ResNet-18 up to its pooled features."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
        self.model = transformers.ResNetModel(transformers.ResNetConfig(**sizes))

    def forward(self, images):
        return self.model(images).pooler_output


@torch.no_grad()
def resnet():
    model, images = Pooled().eval(), torch.randn(8, 3, 224, 224)
    program = torch.export.export(model, (images,))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.optimize_for_inference(torch.jit.trace(model, images))
    peers = {
        "unfrozen": program.module(),
        "torch.jit.optimize_for_inference": scripted,
        "ek.freeze(channels_last=False)": ek.freeze(program, channels_last=False).module(),
        "ek.freeze": ek.freeze(program).module(),
    }
    expected = model(images)
    for peer in [*peers.values(), scripted]:  # TorchScript optimizes on its second call.
        torch.testing.assert_close(peer(images), expected, rtol=1e-3, atol=1e-3)
    times = interleaved({name: partial(peer, images) for name, peer in peers.items()}, rounds=5)
    unfrozen, theirs, _, ours = times.values()
    rows = [[name, duration(time), f"{unfrozen / time:.2f}x", ""] for name, time in times.items()]
    rows[-1][-1] = verdict(unfrozen / ours >= SPEEDUP and ours < theirs)
    return rows


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        weight = self.weight
        for _ in range(FOLDS):
            weight = weight * 0.5
        return self.norm(nn.functional.linear(x, weight)).relu()


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the storages that ops make, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_cpu and not op.is_view:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def cost(layers):
    model = nn.Sequential(*(Block() for _ in range(layers))).eval()
    program = torch.export.export(model, (torch.randn(2, WIDTH),))
    seconds = min(timeit.repeat(partial(ek.freeze, program), number=1, repeat=3))
    with PeakMemory() as memory:
        kept = sum(value.nbytes for value in ek.freeze(program).constants.values())
    sizes = (f"{size / MIB:.0f} MiB" for size in (kept, memory.peak))
    return layers, duration(seconds), duration(seconds / layers), *sizes


def main():
    header = ("model", "layers", "shapes", "ops", "frozen", "at most", "")
    table("Ops that remain after freezing", header, [shrinking(*case) for case in SHRINKING])
    header = ("module", "time", "speed", f"{SPEEDUP}x, and ahead of TorchScript")
    table("ResNet-18 at batch 8", header, resnet())
    header = ("layers", "time", "per layer", "new weights", "peak memory")
    table("The cost of freezing", header, [cost(layers) for layers in (2, 20)])
