"""Looking inside a culprit that is a `cond` or a loop, whose inner values cannot be returned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from exportkit._compare.replay import Replay, Seen
from exportkit._graph.bodies import bodies_of
from exportkit._graph.copy import copy_graph_module
from exportkit._torch.operators import higher_order_name


def body_programs(reference: Replay, seen: Seen, call: Node) -> Iterator[ExportedProgram]:
    """The branch that a call took, or each body of a loop, as a program of its own.

    Its example is the operands that the other side had, which for a loop are the first round's.
    """
    kind, bodies = higher_order_name(call.target), bodies_of(call)
    if not bodies or (kind != "cond" and not bodies[0].loop):
        return
    values = reference.operands_of(call, seen)
    if kind == "cond":
        predicate = map_arg(call.args[0], values.__getitem__)
        bodies = bodies[:1] if predicate else bodies[1:]
    for body in bodies:
        if body.operands is not None:
            operands: Any = map_arg(body.operands, values.__getitem__)
            example = [x[0] if at in body.sliced else x for at, x in enumerate(operands)]
            own = tuple(x.clone() if torch.is_tensor(x) else x for x in example)
            yield torch.export.export(copy_graph_module(body.module), own)
