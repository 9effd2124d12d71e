"""torch's Python pytree, which `torch.export` rests on but does not make public."""

from exportkit._torch import private_names

with private_names():
    from torch.utils import _pytree as pytree

__all__ = ["pytree"]
