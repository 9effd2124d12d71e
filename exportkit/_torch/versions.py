"""Which torch is installed, for the differences that no missing name shows."""

import torch


def is_at_least(release: str) -> bool:
    """Whether this torch is a release such as `"2.12"`, a prerelease of it, or a later one."""
    return torch.__version__ >= f"{release}.0.dev0"
