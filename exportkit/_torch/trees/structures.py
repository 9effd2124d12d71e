"""Putting pytree structures together without making the objects that they describe."""

from exportkit._torch.trees.pytree import pytree


def tuple_of(*items: pytree.TreeSpec) -> pytree.TreeSpec:
    """The structure of a tuple whose items have these structures."""
    return pytree.TreeSpec(tuple, None, list(items))
