"""Freezing a program for inference."""

from __future__ import annotations

from functools import partial

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportkit._passes.channels_last import use_channels_last_
from exportkit._passes.constants import constant_folding_step
from exportkit._passes.framework.evaluation import MAX_GROWTH
from exportkit._passes.framework.runner import run_pass
from exportkit._passes.framework.scope import ProgramScope, Scope
from exportkit._passes.pooling import pool_before_relu_
from exportkit._passes.prune import prune_
from exportkit._passes.scales import fold_scales_
from exportkit._passes.subexpressions import merge_subexpressions_
from exportkit._program.state.lookup import state_specs, value_of
from exportkit._torch.programs import release_weights_


def freeze(
    program: ExportedProgram,
    *,
    channels_last: bool | None = None,
    max_growth: int = MAX_GROWTH,
    release_weights: bool = False,
) -> ExportedProgram:
    """Return a smaller and faster program for inference, with the same results up to rounding.

    Examples:
        >>> nn = torch.nn
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
        >>> frozen = ek.freeze(torch.export.export(model, (torch.ones(2, 3),)))
        >>> [node.name for node in frozen.graph.nodes if node.op == "call_function"]
        ['linear']
        >>> list(frozen.state_dict), list(frozen.constants)
        ([], ['0.weight', '0.bias'])

    It runs `prune`, `eliminate_common_subexpressions`, `fold_constants` and `fold_batch_norm`,
    and folds constant scales and shifts into layers too. Parameters and buffers that the program
    never mutates become constants. The others stay state, of which the result has its own copy.

    Args:
        program: The program to freeze.
        channels_last: Whether to store 4-D convolution weights channels-last. By default, where
            that is expected to be faster. Outputs keep their strides either way. Pass False for a
            program that goes on to ExecuTorch.
        max_growth: How many bytes a folded constant may take beyond those of the weights that it
            is made from.
        release_weights: Whether `program` lets go of its weights once freezing has succeeded.
            Running or saving it then raises `GraphError`.

    Returns:
        The frozen program, which is called as `program` is and accepts the same inputs.

    Raises:
        TypeError: `program` is not an `ExportedProgram`, or `max_growth` is not a number.
        ValueError: `max_growth` is negative.
        GraphError: The program's graph was edited without a call of `sync_signature_`, or the
            program has let go of its weights.
    """
    layout = partial(use_channels_last_, force=bool(channels_last))
    frozen = run_pass(
        program,
        prune_,
        merge_subexpressions_,
        constant_folding_step(max_growth),
        fold_scales_,
        pool_before_relu_,
        *([layout] if channels_last or channels_last is None else []),
        prune_,  # Folding can leave more to prune.
        _make_constants_,
    )
    if release_weights:
        release_weights_(program)
    return frozen


def _make_constants_(scope: Scope) -> bool:
    """The step that turns the parameters and buffers that are never written into constants."""
    if not isinstance(scope, ProgramScope):
        return False
    changed = False
    for node, spec in state_specs(scope.program).items():
        if node in scope.read_only and spec.kind is not InputKind.CONSTANT_TENSOR:
            constant = scope.add_constant_([value_of(scope.program, spec)], scope.read_only[node])
            constant.meta = {**node.meta, **constant.meta}
            constant.meta.pop("tensor_meta", None)
            node.replace_all_uses_with(constant)
            changed = True
    return changed
