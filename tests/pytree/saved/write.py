"""How the programs in this folder were made, with torch 2.13. Run it from the project's root.

They stand for files that users have saved, so never write them again: add new ones.
"""

import enum
import sys
from dataclasses import dataclass, field

import torch

import exportkit as ek

sys.modules["old_library"] = sys.modules[__name__]
__name__ = "old_library"


class Mode(enum.Enum):
    FAST = 1


@ek.register_dataclass(static=["window"])
@dataclass
class Pair:
    x: torch.Tensor
    mode: Mode
    dtype: torch.dtype
    window: tuple
    mask: None


@dataclass
class Plain:
    x: torch.Tensor
    mask: None


@dataclass
class Result:
    y: torch.Tensor
    total: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.total = self.y.sum()


class Scale(torch.nn.Module):
    def forward(self, pair):
        return Pair(pair.x * pair.window[0], pair.mode, pair.dtype, pair.window, None)


class Increment(torch.nn.Module):
    def forward(self, plain):
        return Result(plain.x + 1)


def save(program, name):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, f"tests/pytree/saved/{name}.pt2")


pair = Pair(torch.ones(2), Mode.FAST, torch.float16, (2, 0.5), None)
save(ek.export(Scale(), (pair,)), "format_1")
for cls in (Plain, Result):
    torch.export.register_dataclass(cls, serialized_type_name=f"saved.{cls.__name__}")
save(torch.export.export(Increment(), (Plain(torch.ones(2), None),)), "torch_registration")
