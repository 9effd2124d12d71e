"""The options with which TensorRT's `trtexec` builds an engine for a range of shapes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from exportkit._contract.deployed.ports import PortNames
from exportkit._contract.emit import omissions
from exportkit._contract.plan import Plan
from exportkit._contract.spec import TensorLeaf
from exportkit._errors import UnsupportedError
from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import Expr, apply, evaluate, is_whole, render
from exportkit._symbolic.linear import Undecided
from exportkit._symbolic.search import Sizes
from exportkit._text import listed

_LARGEST = 2**31 - 1


def emit_trtexec(plan: Plan, ports: PortNames | None = None) -> omissions.Emitted:
    """Without the ONNX model's own names, it uses those that torch would give the inputs."""
    plan = plan.safe
    tensors = {path: leaf for path, leaf in plan.leaves.items() if isinstance(leaf, TensorLeaf)}
    if all(isinstance(size, int) for leaf in tensors.values() for size in leaf.shape):
        raise UnsupportedError("all shapes are fixed, and for such a model trtexec takes none")
    names = ports.inputs if ports else {path: _onnx_name(path) for path in tensors}
    tensors = {path: leaf for path, leaf in tensors.items() if path in names}
    if odd := [name for name in names.values() if re.search("[,']", name)]:
        raise UnsupportedError(f"trtexec cannot take the name {odd[0]!r}; rename that input")
    if len(set(names.values())) < len(names):
        raise UnsupportedError("two inputs would have one name in ONNX; rename one in the model")
    try:
        profile = _profile(plan)
    except Undecided:
        raise UnsupportedError("the conditions are too hard to search; restrict the dims") from None
    words = []
    for option, sizes in zip(("min", "opt", "max"), profile, strict=True):
        shapes = (f"{_quoted(names[x])}:{_shape(leaf, sizes)}" for x, leaf in tensors.items())
        words.append(f"--{option}Shapes={shlex.quote(','.join(shapes))}")
    omitted = [*omissions.ties(plan), *map(omissions.element, plan.spec.elements)]
    omitted += [*omissions.aliases(plan), *omissions.other_inputs(plan), *omissions.memory(plan)]
    for dim, (low, high) in plan.ranges.items():
        if profile[0][dim] > low:
            omitted.append(f"calls with {dim} below {profile[0][dim]}, if the contract takes any")
        if profile[2][dim] < high:
            omitted.append(f"calls with {dim} above {profile[2][dim]}, if the contract takes any")
    return omissions.Emitted(" ".join(words) + "\n", omitted)


def _onnx_name(path: str) -> str:
    """The name that torch gives the input, such as `batch_image` for `batch['image']`."""
    name = re.sub(r"\[(['\"]?)(.*?)\1\]", r"_\2", path.strip("'"))
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _quoted(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _shape(leaf: TensorLeaf, sizes: Sizes) -> str:
    return "x".join(str(evaluate(size, sizes)) for size in leaf.shape) or "scalar"


def _profile(plan: Plan) -> tuple[Sizes, Sizes, Sizes]:
    """Three sizes that the plan accepts. No axis shrinks from one to the next."""
    axes = list(dict.fromkeys(site.size for site in plan.sites if not isinstance(site.size, int)))
    if odd := [size for size in axes if not is_whole(size)]:
        raise UnsupportedError(f"cannot choose shapes for an input of the size {render(odd[0])}")
    tests = [each.expr for each in (*plan.held.conditions, *plan.sizes_exist, *plan.values_exist)]
    # A size such as `n // m` has no value at some dims, and this test fails there.
    tests += [apply(">=", x.size, 0) for x in plan.sites if x.axis is not None]
    region = SizeRegion(plan.ranges, tests)
    if unbounded := [x for x in plan.ranges if region.given(apply(">", x, _LARGEST)).point([x])]:
        raise UnsupportedError(
            f"TensorRT needs a largest size for {listed(unbounded)}; restrict the contract, as in "
            f"contract.restrict(dims={{{unbounded[0]!r}: (1, 64)}}), and store or embed that"
        )
    if (least := region.point()) is None:
        raise UnsupportedError("the contract accepts no call")
    region = region.given(*_compared(axes, ">=", least))
    most = _largest(region, dict.fromkeys(least, _LARGEST), least)
    example = {dim.name: dim.example or most[dim.name] for dim in plan.spec.dims}
    caps = {dim: max(example[dim], least[dim]) for dim in least}
    return least, _largest(region.given(*_compared(axes, "<=", most)), caps, least), most


def _compared(axes: list[Expr], relation: str, sizes: Sizes) -> list[Expr]:
    return [apply(relation, size, evaluate(size, sizes)) for size in axes]


def _largest(region: SizeRegion, caps: Mapping[str, int], best: Sizes) -> Sizes:
    """Make each dim in turn as large as it can be, starting from the point `best`."""
    region = region.given(*(apply("<=", dim, cap) for dim, cap in caps.items()))
    for dim in caps:
        high = middle = int(min(caps[dim], region.ranges[dim][1]))
        while best[dim] < high:
            if found := region.given(apply(">=", dim, middle)).point([dim]):
                best = best | found
            else:
                high = middle - 1
            middle = (best[dim] + high + 1) // 2
        region = region.given(apply("==", dim, best[dim]))
    return best
