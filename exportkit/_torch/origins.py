"""Which torch function the model called to produce a node, as `node.meta["torch_fn"]` records."""

from torch.fx import Node

INSIDE_REPLACEMENT = ("replacement", "exportkit.replacement")
"""The `torch_fn` of a node from `replace_pattern` whose value the source does not have."""

_IN_PLACE_OPERATORS = {
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
}


def called_function(node: Node) -> str:
    """A name such as `reshape` or `add_`, or "" if none is known. Decomposing keeps it."""
    _, name = node.meta.get("torch_fn") or ("", "")
    return str(name).rpartition(".")[2]


def call_id(node: Node) -> str:
    """A name such as `linear_3`, which all the nodes of one call share, or "" if none is known."""
    name, _ = node.meta.get("torch_fn") or ("", "")
    return "" if is_from_a_block(node) else str(name)


def traced_from(node: Node) -> str:
    """The name of the earliest node that retracing turned into this one, or "" if there is none."""
    name, sources = "", node.meta.get("from_node")
    while sources:
        name, sources = sources[-1].name, sources[-1].from_node
    return name


def comes_from_a_write(node: Node) -> bool:
    """Whether the model called an in-place function here, even if the node now writes nothing."""
    name = called_function(node)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def is_from_a_block(node: Node) -> bool:
    """Whether decomposing took the node out of an autocast or `no_grad` block.

    Its metadata then names the block, in place of the function and the layer that it came from.
    """
    return called_function(node).startswith("wrap_with_")


def is_inside_replacement(node: Node) -> bool:
    return tuple(node.meta.get("torch_fn") or ()) == INSIDE_REPLACEMENT


def from_one_call(first: Node, second: Node) -> bool:
    """Whether both nodes stand for the same call, as the parts of a decomposed op do."""
    return bool(first.meta.get("torch_fn") == second.meta.get("torch_fn"))
