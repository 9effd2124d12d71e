"""How each higher-order op passes its operands to the graphs that it calls, which are its bodies.

This module does not import torch, so the reader of archives can use it.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """Where one higher-order op has its operands, and what it does with them.

    Attributes:
        operands: The positions of the arguments that hold the operands. Each of those arguments is
            a tuple of operands. If the slice has no end, each is a single operand instead.
        loop: Whether the op runs a body many times.
        sliced: The position of the tuple whose tensors a loop passes on one slice at a time.
        pairs: Whether the body combines two such slices, and so takes that tuple twice.
        carries: Whether a round's results replace the first tuple of operands in the next round.
        extensible: Whether the op passes its last operands on unchanged, so that more can be added.
        always_runs: Whether every call runs the body, so that the assertions there always apply.
    """

    operands: slice
    loop: bool = False
    sliced: int | None = None
    pairs: bool = False
    carries: bool = False
    extensible: bool = False
    always_runs: bool = False


CONVENTIONS = {
    "associative_scan": Convention(slice(1, 3), loop=True, sliced=1, pairs=True, carries=True),
    "cond": Convention(slice(3, 4), extensible=True),
    "hints_wrapper": Convention(slice(1, 2), always_runs=True),
    "invoke_quant": Convention(slice(1, None)),
    "invoke_quant_packed": Convention(slice(1, None)),
    "invoke_subgraph": Convention(slice(2, None), extensible=True, always_runs=True),
    "map_impl": Convention(slice(1, 3), loop=True, sliced=1, extensible=True),
    "run_const_graph": Convention(slice(1, 2)),
    "scan": Convention(slice(1, 4), loop=True, sliced=2, carries=True, extensible=True),
    "strict_mode": Convention(slice(1, 2)),
    "switch": Convention(slice(2, 3)),
    "tag_activation_checkpoint": Convention(slice(1, None)),
    "while_loop": Convention(slice(2, 4), loop=True, carries=True, extensible=True),
    "while_loop_stack_output": Convention(slice(2, 4), loop=True, carries=True),
    "wrap": Convention(slice(1, None), extensible=True, always_runs=True),
    "wrap_with_autocast": Convention(slice(5, None), extensible=True, always_runs=True),
    "wrap_with_set_grad_enabled": Convention(slice(2, None), extensible=True, always_runs=True),
}
ALWAYS_RUN = {name for name, convention in CONVENTIONS.items() if convention.always_runs}

WRITE_NO_OPERAND = {"auto_functionalized", "auto_functionalized_v2", "flex_attention"}
"""The ops that write no operand and return new tensors, whatever their bodies do."""
