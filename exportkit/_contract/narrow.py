"""The ranges of a spec's dims, and narrowing a spec with more conditions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from exportkit._contract.spec import Dimension, Spec
from exportkit._symbolic.expressions import Condition, Op
from exportkit._symbolic.intervals import Interval


def ranges_of(spec: Spec) -> dict[str, Interval]:
    """The values that each dim may take."""
    return {dim.name: _range(dim, spec.strict) for dim in spec.dims}


def _range(dim: Dimension, strict: bool) -> Interval:
    low = 1 if dim.assumed and not strict else dim.min
    return -math.inf if low is None else low, math.inf if dim.max is None else dim.max


def narrowed(spec: Spec, conditions: Iterable[Condition]) -> Spec:
    """The spec with these conditions too. A bound on one dim goes into its range."""
    dims, added = {dim.name: dim for dim in spec.dims}, list(spec.conditions)
    for condition in conditions:
        match condition.expr:
            case Op("<=", (str(name), int(high))):
                if high < _range(dims[name], strict=False)[1]:
                    dims[name] = replace(dims[name], max=high, max_reason=condition.reason)
            case Op(">=", (str(name), int(low))):
                if low > _range(dims[name], strict=False)[0]:
                    reason = condition.reason
                    dims[name] = replace(dims[name], min=low, assumed=False, min_reason=reason)
            case _:
                added.append(condition)
    return replace(spec, dims=tuple(dims.values()), conditions=tuple(added))


def enforced(spec: Spec) -> Spec:
    """The spec with only the conditions and limits that it holds calls to."""
    if not spec.values:
        return replace(spec, elements=(), safe_conditions=())
    return replace(narrowed(spec, spec.safe_conditions), safe_conditions=())
