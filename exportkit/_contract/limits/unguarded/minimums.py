"""The least sizes at which an op runs.

torch traces as if every dynamic size were at least 2, so it records no guard for an op that needs
one element or two. `x.amax()`, `x.topk(2)` and a convolution are exported as if any size would do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from exportkit._contract.limits.lookups import number_of
from exportkit._symbolic.expressions import Expr
from exportkit._symbolic.inequalities import equal, join

INFER_A_SIZE = ("view", "_unsafe_view", "reshape", "unflatten")

_Arguments = Mapping[Any, Any]


class Minimum(NamedTuple):
    """An op needs `size` to be at least `least`, `unless` that condition holds.

    Without `surely`, only some of torch's kernels need it.
    """

    size: Expr
    least: int = 1
    unless: Expr = False
    surely: bool = True


def _shape(arguments: _Arguments) -> tuple[Expr, ...]:
    shape: tuple[Expr, ...] = arguments["self" if "self" in arguments else "input"].shape
    return shape


def _listed(given: Any) -> list[Any]:
    """The items of an argument that may be left out, be one value or be several."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | range) else [given]


def _along(
    arguments: _Arguments, axes: int | Sequence[int] | None = None, least: Any = 1
) -> list[Minimum]:
    """No `axes` mean all of them. A `least` that is symbolic is left to torch's guards."""
    if not (shape := _shape(arguments)) or not isinstance(least, int):
        return []
    return [Minimum(shape[axis], least) for axis in _listed(axes) or range(len(shape))]


def _beside_minus_one(arguments: _Arguments) -> list[Minimum]:
    """A size of -1 is found by dividing by the others."""
    sizes = next((arguments[x] for x in ("size", "shape", "sizes") if x in arguments), ())
    return [Minimum(number_of(x)) for x in sizes if not isinstance(x, int)] if -1 in sizes else []


def _extreme(arguments: _Arguments) -> list[Minimum]:
    return [] if "other" in arguments else _along(arguments, arguments.get("dim"))


def _ranking(arguments: _Arguments) -> list[Minimum]:
    return _along(arguments, arguments.get("dim", -1), arguments.get("k", 1))


def _median(arguments: _Arguments) -> list[Minimum]:
    """The median of a whole tensor is NaN if that is empty."""
    return _extreme(arguments) if "dim" in arguments else []


def _norm(arguments: _Arguments) -> list[Minimum]:
    """A norm that is a sum is 0 for no elements, and the others have no value."""
    order = arguments.get("ord") or 2
    return _extreme(arguments) if order < 0 or order == math.inf else []


def _vector_or_matrix_norm(arguments: _Arguments) -> list[Minimum]:
    is_of_vector = len(_listed(arguments.get("dim")) or _shape(arguments)) == 1
    return _norm(arguments) if is_of_vector else []


def _narrow(arguments: _Arguments) -> list[Minimum]:
    start, length = arguments["start"], arguments["length"]
    if not (isinstance(start, int) and isinstance(length, int)):
        return []
    return _along(arguments, arguments["dim"], -start if start < 0 else start + length)


def _unfold(arguments: _Arguments) -> list[Minimum]:
    return _along(arguments, arguments["dimension"], arguments["size"])


def _transform(arguments: _Arguments, needs: Mapping[int, Minimum]) -> list[Minimum]:
    """The `needs` of the transformed axes. Before torch 2.15, MKL refuses an empty batch too."""
    shape = _shape(arguments)
    batch = (size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & {*needs})
    return [*needs.values(), *(Minimum(size, surely=False) for size in batch if needs)]


def _fourier(arguments: _Arguments, rank: int | None, to_real: bool = False) -> list[Minimum]:
    """The input is padded or cut to a given length. From `n` values come `2*(n - 1)` real ones."""
    shape = _shape(arguments)
    lengths = _listed(arguments.get("n" if rank == 1 else "s"))
    axes = arguments.get("dim")
    axes = range(-(rank or len(lengths) or len(shape)), 0) if axes is None else _listed(axes)
    needs = {
        axis: Minimum(shape[axis], 2 if to_real and axis == axes[-1] else 1)
        if length == -1
        else Minimum(number_of(length))
        for axis, length in zip(axes, lengths or [-1] * len(axes), strict=True)
    }
    return _transform(arguments, needs)


def _decomposed_fourier(arguments: _Arguments) -> list[Minimum]:
    """These ops do not check their input, so it is up to the kernel whether an empty one fails."""
    sizes = (*_shape(arguments), number_of(arguments.get("last_dim_size", 1)))
    return [Minimum(size, surely=False) for size in sizes if arguments["dim"]]


def _short_time_fourier(arguments: _Arguments) -> list[Minimum]:
    return _transform(arguments, {-1: Minimum(_shape(arguments)[-1])})


def _per_axis(given: Any, rank: int) -> list[Any]:
    listed = _listed(given)
    return listed * rank if len(listed) == 1 else listed


def _windows(arguments: _Arguments, kernel: Sequence[Any]) -> list[int]:
    """For each spatial axis, the least size at which a window fits into the padded input."""
    rank, padding = len(kernel), arguments.get("padding", 0)
    pads = _per_axis(0 if padding == "valid" else padding, rank)
    dilations = _per_axis(arguments.get("dilation", 1), rank)
    strides = _per_axis(arguments.get("stride") or list(kernel), rank)
    if not all(isinstance(x, int) for x in (*kernel, *pads, *dilations, *strides)):
        return [1] * rank  # The padding is "same", or the window is symbolic.
    return [
        dilation * (width - 1) + 1 - 2 * pad - (stride - 1 if arguments.get("ceil_mode") else 0)
        for width, pad, dilation, stride in zip(kernel, pads, dilations, strides, strict=True)
    ]


def _spreads(arguments: _Arguments, kernel: Sequence[Any]) -> list[int]:
    """For each spatial axis, the least size of which a transposed convolution leaves something."""
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    options = (_per_axis(arguments.get(name, each), len(kernel)) for name, each in defaults.items())
    return [
        1 - (dilation * (width - 1) + extra - 2 * pad) // stride if isinstance(width, int) else 1
        for width, stride, pad, dilation, extra in zip(kernel, *options, strict=True)
    ]


def _convolution(arguments: _Arguments, transposed: bool = False) -> list[Minimum]:
    """With no batch or no channels, torch only checks that a window fits into the padded input."""
    shape, kernel = _shape(arguments), arguments["weight"].shape[2:]
    leading, sizes = shape[: -len(kernel)], shape[-len(kernel) :]
    has_no_work = join("or", (equal(size, 0) for size in leading))
    if arguments.get("transposed", transposed):
        spreads = zip(sizes, _spreads(arguments, kernel), strict=True)
        # oneDNN gives an empty result where the other kernels raise.
        uncropped = [
            Minimum(size, least, has_no_work, False) for size, least in spreads if least > 1
        ]
        return [*(Minimum(size, 1, has_no_work) for size in sizes), *uncropped]
    return [
        Minimum(size, least) if least > 0 else Minimum(size, 1, has_no_work)
        for size, least in zip(sizes, _windows(arguments, kernel), strict=True)
    ]


def _pooling(arguments: _Arguments, rank: int) -> list[Minimum]:
    *_, channels = _shape(arguments)[:-rank]
    windows = _windows(arguments, _per_axis(arguments["kernel_size"], rank))
    sizes = zip(_shape(arguments)[-rank:], windows, strict=True)
    return [Minimum(channels), *(Minimum(size, max(least, 1)) for size, least in sizes)]


def _average_pooling_3d(arguments: _Arguments) -> list[Minimum]:
    """Of all poolings, only this one needs a window to fit without the padding."""
    return _pooling({**arguments, "padding": 0, "ceil_mode": False}, 3)


def _all_but_the_batch(arguments: _Arguments) -> list[Minimum]:
    return list(map(Minimum, _shape(arguments)[1:]))


def _decomposed_average(arguments: _Arguments, rank: int) -> list[Minimum]:
    """With three axes, older versions of torch need a channel too."""
    channels = _shape(arguments)[1:-rank] if rank == 3 else ()
    return [*_along(arguments, range(-rank, 0)), *(Minimum(x, surely=False) for x in channels)]


def _adaptive_average(arguments: _Arguments, rank: int) -> list[Minimum]:
    """With one result for each channel, torch takes a mean, which is NaN for no elements."""
    is_mean = join("and", (equal(number_of(size), 1) for size in arguments["output_size"]))
    return [each._replace(unless=is_mean) for each in _decomposed_average(arguments, rank)]


def _padding(arguments: _Arguments, mode: str = "constant") -> list[Minimum]:
    """A reflection skips the element at the edge, and a circular padding wraps at most once."""
    mode, pads = arguments.get("mode", mode), arguments["pad" if "pad" in arguments else "padding"]
    found = []
    if mode in ("reflect", "replicate"):
        found += _along(arguments, range(-1 - len(pads) // 2, 0))
    for index, pad in enumerate(pads):
        if mode in ("reflect", "circular") and isinstance(pad, int):
            found += _along(arguments, -1 - index // 2, pad + (mode == "reflect"))
    return found


_Rule = Callable[[_Arguments], list[Minimum]]


def _spatial(rank: int) -> dict[str, _Rule]:
    """The ops that have a version for each number of spatial axes."""
    return {
        f"conv{rank}d": _convolution,
        f"conv_transpose{rank}d": partial(_convolution, transposed=True),
        f"avg_pool{rank}d": partial(_pooling, rank=rank),
        f"max_pool{rank}d": partial(_pooling, rank=rank),
        f"max_pool{rank}d_with_indices": partial(_pooling, rank=rank),
        f"adaptive_avg_pool{rank}d": partial(_adaptive_average, rank=rank),
        f"_adaptive_avg_pool{rank}d": partial(_decomposed_average, rank=rank),
        f"adaptive_max_pool{rank}d": _all_but_the_batch,
        f"upsample_nearest{rank}d": _all_but_the_batch,
        f"_upsample_nearest_exact{rank}d": _all_but_the_batch,
        f"reflection_pad{rank}d": partial(_padding, mode="reflect"),
        f"replication_pad{rank}d": partial(_padding, mode="replicate"),
    }


_TRANSFORMS = {
    f"fft_{kind}{suffix}": partial(_fourier, rank=rank, to_real=kind in ("irfft", "hfft"))
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for suffix, rank in (("", 1), ("2", 2), ("n", None))
}
_INTERPOLATE = (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
MINIMUMS: dict[str, _Rule] = {
    **dict.fromkeys(INFER_A_SIZE, _beside_minus_one),
    **dict.fromkeys(("amax", "amin", "aminmax", "max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("mode", "kthvalue", "topk"), _ranking),
    **dict.fromkeys(("median", "nanmedian"), _median),
    **dict.fromkeys(("quantile", "nanquantile"), _along),
    **dict.fromkeys(("_fft_r2c", "_fft_c2c", "_fft_c2r"), _decomposed_fourier),
    **_TRANSFORMS,
    **dict.fromkeys(_INTERPOLATE, _all_but_the_batch),
    **_spatial(1),
    **_spatial(2),
    **_spatial(3),
    "avg_pool3d": _average_pooling_3d,
    "convolution": _convolution,
    "linalg_norm": _vector_or_matrix_norm,
    "linalg_vector_norm": _norm,
    "narrow": _narrow,
    "pad": _padding,
    "stft": _short_time_fourier,
    "unfold": _unfold,
}
