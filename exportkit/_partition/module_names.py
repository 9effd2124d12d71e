"""The qualified names of the modules around a submodule or a weight."""

import re


def with_parents(name: str) -> list[str]:
    """The names from the root's down to this one: `"a.b"` gives `["", "a", "a.b"]`.

    torch may number a later call of a module, as in `"a.b@1"`. That number is dropped.
    """
    steps = re.sub(r"@\d+$", "", name).split(".") if name else []
    return [".".join(steps[:count]) for count in range(len(steps) + 1)]
