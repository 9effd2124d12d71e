"""The tests in this folder need a CUDA device, and are skipped without one."""

import pytest
import torch
from torch.utils import _pytree as pytree

GPU = "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_gpu(values):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(GPU), values)
