"""Making inputs that a contract accepts."""

from __future__ import annotations

import json
import operator
import random
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from exportkit._contract.check.spelling import Call
from exportkit._contract.check.tensors import torch_value
from exportkit._contract.plan import Plan
from exportkit._contract.sample.assemble import assemble
from exportkit._contract.sample.indices import within_limits
from exportkit._contract.spec import ConstantLeaf, Leaf, NumberLeaf, ObjectLeaf, TensorLeaf
from exportkit._errors import (
    FormatError,
    InputError,
    InputTypeError,
    UnsupportedError,
    Violation,
)
from exportkit._formats import constants
from exportkit._symbolic.expressions import UNDEFINED, Expr, evaluate, render, symbols
from exportkit._symbolic.search import MOST_STEPS, Sizes, SizeSearch
from exportkit._text import clipped, listed, short_type


def sample(plan: Plan, sizes: Mapping[str, int] | None, seed: int) -> Call:
    """A valid call with the dims in `sizes` pinned. No other dim is 0 unless it has to be."""
    # As text, since `Random` gives the seeds 1 and -1 the same numbers.
    rng = random.Random(str(_whole(seed, "seed")))
    pins = pins_of(sizes)
    found = search_for(plan, pins).pick(pins, lambda: rng.randint(0, MOST_STEPS), start=1)
    return call_at(plan, found, rng.getrandbits(32))


def search_for(plan: Plan, pins: Sizes) -> SizeSearch:
    """The search that keeps to the safe conditions, unless the pinned sizes break them."""
    if plan.safe is not plan:
        with suppress(InputError):
            plan.safe.search.pick(pins, lambda: 0, start=1)
            return plan.safe.search
    return plan.search


def pins_of(sizes: Mapping[str, int] | None) -> Sizes:
    """What a user gave as `sizes`, as plain ints. Raises `InputError`."""
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping):
        raise _wrong_type("sizes", "a dict from dim name to int, such as {'batch': 4}", sizes)
    return {dim: _whole(size, f"sizes[{dim!r}]") for dim, size in sizes.items()}


def call_at(plan: Plan, sizes: Sizes, seed: int) -> Call:
    """A call with random values at these valid sizes."""
    generator = torch.Generator().manual_seed(seed)
    values = {path: random_leaf(path, leaf, sizes, generator) for path, leaf in plan.leaves.items()}
    for path, limits in plan.elements.items():
        with _refusing(path):
            values[path] = within_limits(values[path], limits, sizes, generator, redraw=True)
    return assemble(plan.spec, arranged(plan, sizes, values))


def random_leaf(path: str, leaf: Leaf, sizes: Sizes, generator: torch.Generator) -> Any:
    """Floats are standard normal. Integers are 0 or 1, which suits a mask."""
    match leaf:
        case TensorLeaf():
            dtype = torch_value("dtype", leaf.dtype)
            with _refusing(path):
                return _random_tensor(shape_at(leaf, sizes), dtype, generator, path)
        case NumberLeaf(size=None):
            value = torch.randn((), generator=generator, device="cpu").item()
            return {"float": value, "bool": value > 0, "int": int(value > 0)}[leaf.type]
        case NumberLeaf(size=size) if size is not None:
            with _refusing(path):
                return _value(size, sizes)
        case ConstantLeaf():
            try:
                return constants.decode(json.loads(leaf.text))
            except FormatError as error:
                raise UnsupportedError(f"cannot make {path}: {error}") from None
    assert isinstance(leaf, ObjectLeaf)
    raise UnsupportedError(
        f"cannot make {path}, as a contract does not say what a {short_type(leaf.type)} holds"
    )


def shape_at(leaf: TensorLeaf, sizes: Sizes) -> list[int]:
    return [_value(size, sizes) for size in leaf.shape]


def _value(size: Expr, sizes: Sizes) -> int:
    try:
        value = evaluate(size, sizes)
        if value == int(value):
            return int(value)
    except UNDEFINED:
        pass
    where = listed([f"{dim} is {sizes[dim]}" for dim in symbols(size)])
    raise ValueError(f"{render(size)} is not a whole number{where and f' when {where}'}")


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    """A contract that was edited can ask for sizes or strides that no tensor has."""
    try:
        yield
    except (RuntimeError, *UNDEFINED) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"cannot make {path}: {clipped(reason, 200)}") from error


def arranged(plan: Plan, sizes: Sizes, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with tensors on the device, in the layout and as the aliases of the plan."""
    result = dict(values)
    for path, leaf in plan.leaves.items():
        if isinstance(leaf, TensorLeaf):
            tensor = _on_device(values[path], leaf, path)
            with _refusing(path):
                result[path] = _laid_out(tensor, leaf, sizes, plan.spec.strict, path)
    for alias in plan.spec.aliases:
        read = next(filter(plan.elements.__contains__, alias.paths), alias.paths[0])
        result.update(dict.fromkeys(alias.paths, result[read]))
    return result


def _random_tensor(
    shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator, path: str
) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.complex64 if dtype.is_complex else torch.float32
        values = torch.randn(shape, generator=generator, dtype=drawn, device="cpu")
    else:
        values = torch.randint(2, shape, generator=generator, dtype=torch.uint8, device="cpu")
    if not _converts(dtype):
        raise UnsupportedError(f"cannot make {path}, as torch cannot convert numbers to {dtype}")
    return values.to(dtype)


def _converts(dtype: torch.dtype) -> bool:
    """False for the quantized and packed dtypes."""
    try:
        torch.zeros(1, device="cpu").to(dtype)
    except RuntimeError:
        return False
    return True


def _on_device(tensor: torch.Tensor, leaf: TensorLeaf, path: str) -> torch.Tensor:
    device = torch_value("device", leaf.device)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnsupportedError(
            f"cannot make {path}, as this machine has no device {leaf.device}"
        ) from error
    return tensor.to(device)


def _laid_out(
    tensor: torch.Tensor, leaf: TensorLeaf, sizes: Sizes, strict: bool, path: str
) -> torch.Tensor:
    if leaf.layout in ("sparse_coo", "sparse_csr", "sparse_csc"):
        return tensor.to_sparse(layout=torch_value("layout", leaf.layout))
    if leaf.layout != "strided":
        raise UnsupportedError(f"cannot make {path}, which has the layout {leaf.layout}")
    if not leaf.strides or tensor.numel() == 0:
        return tensor
    # A stride that is not recorded comes from a slice, so it spans at least the whole tensor.
    strides = [tensor.numel() if s is None else _value(s, sizes) for s in leaf.strides]
    if strict:
        last = sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
        strided = tensor.new_zeros(last + 1).as_strided(tensor.shape, strides)
        stored = tuple(slice(None if step else 1) for step in strides)  # A stride of 0 repeats.
        strided[stored] = tensor[stored]
        return strided
    # The graph's views may rely on the order of the axes in memory.
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    if 0 in strides or tensor.permute(order).is_contiguous():
        return tensor
    memory = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return memory.copy_(tensor)


def _whole(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise _wrong_type(name, "an int", value)


def _wrong_type(name: str, expected: str, value: object) -> InputError:
    message = f"{name} must be {expected}, got {reprlib.repr(value)}"
    return InputTypeError(message, [Violation("type", "", None, expected, value, message)])
