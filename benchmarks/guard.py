"""A guarded call beside the runtime's own, on a model so small that the overhead is all."""

import tempfile
import timeit
from pathlib import Path

import onnxruntime
import torch
from torch.export import Dim

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict


class Small(torch.nn.Module):
    def forward(self, x, y, z):
        return x * y + z


def times(statements, **names):
    return interleaved({x: timeit.Timer(x, globals=names) for x in statements}).values()


def aoti_rows(program, contract, inputs, folder):
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
    stock = torch._inductor.aoti_load_package(path)
    names = {"guarded": ek.guard(stock, contract), "stock": stock, "run": stock.loader.boxed_run}
    statements = ("guarded(*inputs)", "stock(*inputs)", "run([*inputs])")
    ours, theirs, alone = times(statements, inputs=inputs, **names)
    ratio = f"{theirs / ours:.1f}x, {verdict(ours < theirs)}"
    yield duration(ours), duration(theirs), ratio, duration(alone)


def onnx_rows(program, contract, inputs, folder):
    torch.onnx.export(program, verbose=False).save(path := Path(folder, "m.onnx"))
    session, arrays = onnxruntime.InferenceSession(path), [x.numpy() for x in inputs]
    names = {"guarded": ek.guard(session, contract), "session": session}
    statements = ("session.run(None, feed)", "guarded(*arrays)", "guarded(*inputs)")
    feed = dict(zip("xyz", arrays, strict=True))
    stock, *guarded = times(statements, feed=feed, arrays=arrays, inputs=inputs, **names)
    for kind, ours in zip(("NumPy arrays", "tensors"), guarded, strict=True):
        more = f"{duration(ours - stock)}, {verdict(ours - stock <= 10e-6)}"
        yield kind, duration(ours), duration(stock), more, f"{ours / stock:.2f}x"


def main():
    inputs, batch = tuple(torch.randn(4, 8) for _ in range(3)), Dim("batch", min=1, max=64)
    program = ek.export(Small(), inputs, dynamic_shapes=[{0: batch}] * 3)
    subject = program, ek.InputContract.from_program(program), inputs
    with tempfile.TemporaryDirectory() as folder:
        header = ("guard", "torch's wrapper", "Faster by", "The runtime alone")
        table("AOTInductor", header, list(aoti_rows(*subject, folder)))
        header = ("Inputs", "guard", "session.run", "More by", "As long as")
        table("ONNX Runtime", header, list(onnx_rows(*subject, folder)))
