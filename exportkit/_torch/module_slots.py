"""The dictionaries in which an `nn.Module` keeps its attributes."""

from typing import Any

from torch import nn


def holder_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The dictionary that holds an attribute. Reading it is much quicker than `getattr`.

    `to`, `load_state_dict` and `torch.func.functional_call` all update it in place.
    """
    holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, module._modules)
    return next((holder for holder in holders if name in holder), vars(module))
