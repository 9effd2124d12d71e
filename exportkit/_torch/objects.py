"""Custom (TorchBind) objects."""

import torch
from torch.export.graph_signature import CustomObjArgument


def object_argument(value: torch.ScriptObject) -> CustomObjArgument:
    """How a signature, and a placeholder's `val`, describe this object. Its name is left empty."""
    return CustomObjArgument("", value._type().qualified_name())  # type: ignore[attr-defined]
