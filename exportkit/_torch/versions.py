"""Which torch is installed, for the differences that no missing name shows."""

import torch

from exportkit._errors import UnsupportedError


def is_at_least(release: str) -> bool:
    """Whether this torch is a release such as `"2.12"`, a prerelease of it, or a later one."""
    return torch.__version__ >= f"{release}.0.dev0"


def require_torch(release: str, feature: str, way_out: str) -> None:
    """Refuse a feature on a torch that is older than `release`."""
    if not is_at_least(release):
        raise UnsupportedError(
            f"{feature} needs torch {release} or later, and this is {torch.__version__}; "
            f"upgrade torch, or {way_out}"
        )
