"""torch's Python pytree, which `torch.export` rests on but does not make public."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
