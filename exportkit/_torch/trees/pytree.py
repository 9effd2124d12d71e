"""torch's Python pytree, which `torch.export` is built on but does not make public.

Code outside `_torch` may use only its `tree_*` functions, `keystr`, `key_get`, the key classes, and
`TreeSpec` as a type. Anything else, such as `SUPPORTED_NODES`, gets a function in `nodes` or
`registry`. `tests/torch/test_private_names.py` enforces this.
"""

from exportkit._torch import private_names

with private_names():
    from torch.utils import _pytree as pytree

__all__ = ["pytree"]
