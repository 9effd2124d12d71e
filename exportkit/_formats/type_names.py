"""The names under which torch saves the builtin containers, and one of ours."""

TUPLE, LIST, DICT = "builtins.tuple", "builtins.list", "builtins.dict"
SEQUENCES = (TUPLE, LIST, "collections.deque")
MAPPINGS = (DICT, "collections.OrderedDict", "collections.defaultdict")
CONSTANT = "exportkit.constant"
"""Our node for a constant in a result. Its context is the encoded value."""
_PLAIN = {
    "torch.Size": TUPLE,
    "torch.fx.immutable_collections.immutable_list": LIST,
    "torch.fx.immutable_collections.immutable_dict": DICT,
}


def plain_name(type_name: str) -> str:
    """Tracing swaps some containers for look-alikes, so they count as the same."""
    return _PLAIN.get(type_name, type_name)
