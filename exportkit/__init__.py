"""A public, stable toolkit around `torch.export`.

The public names are listed in `__init__.pyi`. Each is loaded on first use, so importing this
package does not import torch.
"""

import lazy_loader as _lazy_loader

from exportkit import _stored

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


_stored.add_former_modules_()
