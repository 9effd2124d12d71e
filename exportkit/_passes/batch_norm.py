"""Folding eval-mode batch norm into the layer before it."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._graph.calls import aten_ops, with_first_result
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.layers import LayerFolder, layer_of
from exportkit._passes.framework.runner import run_pass
from exportkit._passes.framework.scope import Scope

BATCH_NORMS = aten_ops(
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_batch_norm_no_update", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
)


def fold_batch_norm(program: ExportedProgram) -> ExportedProgram:
    """Return a program whose convolutions and linear layers do the batch norm that follows them.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
        >>> program = torch.export.export(model, (torch.ones(1, 3, 8, 8),))
        >>> folded = ek.fold_batch_norm(program)
        >>> [node.name for node in folded.graph.nodes if node.op == "call_function"]
        ['conv2d']

    A batch norm stays if it uses the statistics of the batch, if the program mutates its weights
    or the layer's, if something else reads the layer's result, or if a folded weight would
    overflow, vanish or go subnormal in its dtype. Results change by rounding only.

    Args:
        program: The program, which is not changed.

    Returns:
        A program that holds the new weights as constants, under the names of the old ones.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        GraphError: The program's graph was edited without a call of `sync_signature_`, or the
            program has let go of its weights.
    """
    return run_pass(program, _fold_batch_norms_)


def _fold_batch_norms_(scope: Scope) -> bool:
    folder = LayerFolder(scope)
    changed = False
    for node in list(scope.graph.nodes):
        if node.target in BATCH_NORMS:
            changed |= fold_one_batch_norm_(folder, node)
    return changed


def fold_one_batch_norm_(folder: LayerFolder, node: Node) -> bool:
    """Fold a batch norm into the layer before it if that is safe, and return whether it was."""
    arguments = arguments_of(node)
    layer = layer_of(arguments["input"])
    eps = "eps" if "eps" in arguments else "epsilon"  # cuDNN and MIOpen spell it out.
    operands = [arguments[name] for name in ("running_mean", "running_var", eps, "weight", "bias")]
    if layer is None or arguments.get("training") or None in operands[:2]:
        return False
    ops = with_first_result(node)
    # A batch norm scales axis 1, which must be where the layer puts its channels.
    same_axis = layer.node.meta["val"].ndim + layer.axis == 1
    return bool(ops) and same_axis and folder.fold_(layer, ops, operands, _scale_and_shift)


def _scale_and_shift(
    mean: torch.Tensor,
    variance: torch.Tensor,
    eps: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (1 if weight is None else weight) / (variance + eps).sqrt()
    return scale, (0 if bias is None else bias) - mean * scale
