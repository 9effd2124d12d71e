"""Run a small Llama as a pipeline of two processes, each of which loads only its own stage.

`python examples/pipeline.py` does everything on this machine. On several machines, save the stages
with `python examples/pipeline.py save FOLDER`, and start `examples/pipeline.py run FOLDER` under
torchrun. Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as `eth0`.
Otherwise gloo listens on the address of the machine's name, which is often loopback.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

CUTS = ["llama.model.layers.1"]
MICRO_BATCHES = 4
MICRO_BATCH_SHAPE = (3, 5)


class Logits(torch.nn.Module):
    """A pipeline joins the results of its micro-batches, so they must be tensors."""

    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, input_ids):
        return self.llama(input_ids, use_cache=False).logits


def save(folder):
    """Write one file for each stage, a batch, and what the whole model makes of it."""
    # Imported here, because running a stage takes only torch.
    import transformers

    import exportkit as ek

    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=2,
    )
    model = Logits(transformers.LlamaForCausalLM(config)).eval()
    # A pipeline sends tensors of one shape only. A static first stage refuses any other.
    program = ek.export(model, (torch.randint(64, MICRO_BATCH_SHAPE),))

    folder.mkdir(parents=True, exist_ok=True)
    for rank, stage in enumerate(ek.split_program(program, at=CUTS)):
        torch.export.save(stage, folder / f"stage{rank}.pt2")
        print(f"stage {rank} holds {len(stage.state_dict)} of {len(program.state_dict)} weights")
    batch = torch.cat([torch.randint(64, MICRO_BATCH_SHAPE) for _ in range(MICRO_BATCHES)])
    torch.save(batch, folder / "batch.pt")
    torch.save(model(batch).detach(), folder / "expected.pt")


def run(folder, init_method="env://"):
    """Run this process's stage. torchrun says which that is in RANK and WORLD_SIZE."""
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method, rank=rank, world_size=count)
    program = torch.export.load(folder / f"stage{rank}.pt2")
    # Without these shapes, torch would learn them by running the stage on uninitialized memory.
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    takes = tuple(values[name] for name in program.graph_signature.user_inputs)
    returns = tuple(values[name] for name in program.graph_signature.user_outputs)
    stage = PipelineStage(program.module(), rank, count, torch.device("cpu"), takes, returns)
    schedule = ScheduleGPipe(stage, MICRO_BATCHES)

    inputs = [torch.load(folder / "batch.pt")] if stage.is_first else []
    with torch.no_grad():
        logits = schedule.step(*inputs)
    if stage.is_last:
        torch.testing.assert_close(logits, torch.load(folder / "expected.pt"))
        print(f"{MICRO_BATCHES} micro-batches gave logits {list(logits.shape)} that match eager")
    dist.barrier()
    dist.destroy_process_group()


def run_here(folder):
    """Start one process for each stage. They meet through a file, and talk over loopback."""
    count = len(CUTS) + 1
    command = [sys.executable, __file__, "run", folder, (folder / "meeting").as_uri()]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {**os.environ, "WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": loopback}
    with ExitStack() as cleanup:
        workers = []
        for rank in range(count):
            environment = {**shared, "RANK": str(rank)}
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            workers.append(worker)
        for worker in reversed(workers):
            print(worker.communicate(timeout=300)[0], end="")
            if worker.returncode:
                sys.exit("a stage failed")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            with tempfile.TemporaryDirectory() as temporary:
                save(Path(temporary))
                run_here(Path(temporary))
        case ["save", folder]:
            save(Path(folder))
        case ["run", folder, *init_method]:
            run(Path(folder), *init_method)
        case _:
            sys.exit(__doc__)
