"""A `config.pbtxt` for Triton Inference Server. Its fields are those of `model_config.proto`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from exportkit._contract.deployed.ports import PortNames
from exportkit._contract.emit import omissions
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ConstantLeaf, Leaf, TensorLeaf, output_leaves
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import symbols
from exportkit._text import octal_escaped

_TYPES = {name: name.upper() for name in (*INTEGERS, "bool")}
_TYPES |= {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
_MAX_INT32 = 2**31 - 1


def emit_triton(plan: Plan, names: PortNames | None = None) -> omissions.Emitted:
    """Without the names that an ONNX model has for them, tensors go by their paths."""
    plan = plan.safe
    if plan.spec.outputs is None:
        raise UnsupportedError(
            "the contract does not know its outputs; make it again from its program"
        )
    results = output_leaves(plan.spec)
    inputs, outputs = _tensors(plan.leaves), _tensors(results)
    batch = _batch_dim(plan, [*inputs.values(), *outputs.values()])
    most = plan.ranges[batch][1] if batch else 0
    omitted = [*omissions.ranges(plan, batch), *omissions.ties(plan, batch)]
    if most > _MAX_INT32:
        omitted, batch, most = [*omissions.ranges(plan), *omissions.ties(plan)], "", 0
        omitted.append("batching, for which Triton needs a largest batch; restrict that dim")
    omitted += [*map(omissions.element, plan.spec.elements), *omissions.aliases(plan)]
    omitted += [*omissions.other_inputs(plan), *omissions.memory(plan)]
    omitted += [f"{site} is 0" for site in plan.sites if site.size == 0]
    numbers = (x for x in results if not isinstance(results[x], TensorLeaf | ConstantLeaf))
    omitted += [f"{path} is {describe(results[path])}" for path in numbers]
    scalars = (x for x, leaf in (*inputs.items(), *outputs.items()) if not leaf.shape)
    omitted += [f"{path} has no axes, and is given one of size 1" for path in scalars]
    lines = [f"max_batch_size: {int(most)}"]
    names = names or PortNames({x: x for x in inputs}, {x: x for x in outputs})
    for field, tensors, named in zip(("input", "output"), (inputs, outputs), names, strict=True):
        for path in filter(named.__contains__, tensors):
            lines += _entry(field, named[path], tensors[path], bool(batch))
    return omissions.Emitted("\n".join(lines) + "\n", omitted)


def _tensors(leaves: Mapping[str, Leaf]) -> dict[str, TensorLeaf]:
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, TensorLeaf)}


def _batch_dim(plan: Plan, tensors: list[TensorLeaf]) -> str:
    """The dim that is the first size of every tensor and no other, and may be 1 or more at will."""
    firsts = {leaf.shape[0] if leaf.shape else None for leaf in tensors}
    dim = firsts.pop() if len(firsts) == 1 else None
    if not isinstance(dim, str) or plan.ranges.get(dim, (math.inf,))[0] > 1:
        return ""
    others = [size for leaf in tensors for size in leaf.shape[1:]]
    others += [each.expr for each in plan.held.conditions]
    others += [site.size for site in plan.sites if site.axis is None]
    others += [end for limit in plan.spec.elements for end in (limit.min, limit.max) if end]
    return "" if any(dim in symbols(each) for each in others) else dim


def _entry(field: str, name: str, leaf: TensorLeaf, is_batched: bool) -> Iterator[str]:
    if leaf.dtype not in _TYPES:
        raise UnsupportedError(f"{name} is {describe(leaf)}, and Triton has no such data type")
    dims = [size if isinstance(size, int) and size else -1 for size in leaf.shape[is_batched:]]
    yield f"{field} {{"
    yield f'  name: "{octal_escaped(name)}"'
    yield f"  data_type: TYPE_{_TYPES[leaf.dtype]}"
    yield f"  dims: {dims or [1]}"
    if is_batched and not dims:  # Triton needs one size beside the batch, and can remove it again.
        yield "  reshape { shape: [] }"
    yield "}"
