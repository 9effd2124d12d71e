"""The count that autograd keeps of the writes to a tensor."""

import torch


def write_count(tensor: torch.Tensor) -> int:
    """It misses writes through `.data` or NumPy, and stays 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version
