"""A public, stable toolkit around `torch.export`.

The public names are listed in `__init__.pyi`. Each is loaded on first use, so importing this
package does not import torch.
"""

import sys as _sys

import lazy_loader as _lazy_loader

from exportkit import _stored

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


_stored.add_former_modules_()

if "torch" in _sys.modules:
    # `torch.export.load` needs this for a program that returns a string. Otherwise the first name
    # that needs torch imports it.
    from exportkit._torch.trees import constant_node as _constant_node  # noqa: F401
