"""torch's private names, and the differences between its versions.

There is a file for each topic, so that a name that a later torch lacks fails only the features that
need it.
"""

import contextlib
from collections.abc import Iterator

from exportkit._errors import UnsupportedError


@contextlib.contextmanager
def private_names() -> Iterator[None]:
    """Wrap each import of a private name in this, so that a missing name gives a clear error."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        import torch

        raise UnsupportedError(
            f"this feature needs a part of torch that torch {torch.__version__} lacks: {error}; "
            "upgrade exportkit, or install a torch from 2.10 to 2.16"
        ) from error
