"""Giving the dims of a spec other names."""

from __future__ import annotations

import keyword
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial

from exportkit._contract.spec import Spec, map_leaves, map_outputs, map_sizes
from exportkit._errors import UnsupportedValueError, require_type
from exportkit._symbolic.expressions import Condition, substitute
from exportkit._text import clipped, did_you_mean, listed


def checked_names(spec: Spec, names: Mapping[str, str]) -> dict[str, str]:
    """What a user gave as `names`, once each new name is seen to read back as itself."""
    require_type("names", names, Mapping, advice="give the new name of each dim by its old one")
    dims, checked = [dim.name for dim in spec.dims], {}
    for old, new in names.items():
        require_dim("names", old, dims)
        require_type(f"names[{old!r}]", new, str)
        checked[old] = new = unicodedata.normalize("NFKC", new)
        if not new.isidentifier() or keyword.iskeyword(new) or new in ("true", "false"):
            raise UnsupportedValueError(
                f"names[{old!r}] is {clipped(repr(new))}, but a dim needs a Python name that is "
                "no keyword, such as 'batch'"
            )
    for new, count in Counter(checked.get(dim, dim) for dim in dims).items():
        if count > 1:
            alike = [dim for dim in dims if checked.get(dim, dim) == new]
            raise UnsupportedValueError(
                f"names would call {listed(alike)} all {new}; to make them equal, use "
                f"restrict(conditions=['{alike[0]} == {alike[1]}'])"
            )
    return checked


def require_dim(argument: str, name: object, dims: Collection[str]) -> None:
    if name not in dims:
        known = f"its dims are {listed(dims)}" if dims else "its sizes are fixed"
        raise UnsupportedValueError(
            f"{argument} has {clipped(repr(name))}, which is no dim of the contract; "
            + did_you_mean(str(name), dims, known)
        )


def renamed(spec: Spec, names: Mapping[str, str]) -> Spec:
    size = cache(partial(substitute, values=names))
    leaf = partial(map_sizes, change=size)

    def conditions(old: tuple[Condition, ...]) -> tuple[Condition, ...]:
        return tuple(replace(each, expr=size(each.expr)) for each in old)

    return replace(
        spec,
        arguments=map_leaves(spec.arguments, leaf),
        outputs=map_outputs(spec.outputs, leaf),
        dims=tuple(replace(dim, name=names.get(dim.name, dim.name)) for dim in spec.dims),
        conditions=conditions(spec.conditions),
        safe_conditions=conditions(spec.safe_conditions),
        assumptions=conditions(spec.assumptions),
        compiler_assumptions=conditions(spec.compiler_assumptions),
        elements=tuple(
            replace(limit, min=limit.min and size(limit.min), max=limit.max and size(limit.max))
            for limit in spec.elements
        ),
    )
