"""A repair of `ExportedProgram.module()` for a field whose name begins another field's name.

torch builds the module's guards by replacing the path of each input in source text. With fields
`image` and `image_mask`, it also replaces the front of the second path, and the result is a
SyntaxError. Nothing that a pytree registration or a program holds can prevent that, so torch's
function is wrapped, though only once such a class has been registered.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

from exportkit._torch import private_names
from exportkit._torch.pytree import pytree


def mend_guards_for(field_names: Iterable[str]) -> None:
    if any(later.startswith(name) for name, later in itertools.combinations(field_names, 2)):
        _wrap_guard_builder()


@functools.cache
def _wrap_guard_builder() -> None:
    with private_names():
        from torch.export import _unlift

        build = _unlift._convert_guards_code_to_fn

    @functools.wraps(build)
    def build_from_whole_paths(guards_code: list[str], paths_of_placeholders: list[Any]) -> Any:
        # A space marks where a path ends. torch reformats its messages, so it never shows.
        paths = list(paths_of_placeholders)
        for index, path in enumerate(paths):
            if isinstance(path[-1], pytree.GetAttrKey):
                whole = re.compile(re.escape(f"L{pytree.keystr(path)}") + r"(?!\w)")
                guards_code = [whole.sub(r"\g<0> ", guard) for guard in guards_code]
                paths[index] = (*path, " ")
        return build(guards_code, paths)

    _unlift._convert_guards_code_to_fn = build_from_whole_paths
