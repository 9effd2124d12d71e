"""The steps that generated models are made of.

A step takes its module `m` and two earlier values `a` and `b`, and gives another value. Each value
has the shape `[batch, 3, height, 3]`, or `[1, 3, 1, 3]` if it is made from weights alone. Steps
keep their numbers moderate and continuous, so that rounding stays small along a chain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.nn import functional

from exportkit._torch.versions import is_at_least


@dataclass(frozen=True)
class Kind:
    run: Callable
    op: str  # What the step leaves in an exported graph, as part of an op's full name.
    layers: dict = field(default_factory=dict)  # Attribute name -> a function that makes it.


def small(value):
    """A new tensor that broadcasts to every value."""
    return value.mean((0, 2), keepdim=True)


def rows(value):
    return value.reshape(-1, 3)


def _norm(kind):
    norm = kind(3, eps=0.25)
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        tensor.detach().uniform_(0.5, 1.5)
    return norm


LINEAR = {"linear": lambda: nn.Linear(3, 3)}
MATRIX = {"matrix": lambda: nn.Parameter(torch.randn(3, 3) / 2)}
GAIN = {"gain": lambda: nn.Buffer(torch.rand(3) + 0.5)}
CONV = {"conv": lambda: nn.Conv2d(3, 3, 3, padding=1)}
VALID_CONV = {"valid": lambda: nn.Conv2d(3, 3, 3, bias=False)}
UP = {"up": lambda: nn.ConvTranspose2d(3, 3, 3, padding=1, groups=3)}
NORM = {"norm": lambda: _norm(nn.BatchNorm2d)}
ROW_NORM = {"norm": lambda: _norm(nn.BatchNorm1d)}
SMALL_MATRIX = {"matrix": lambda: nn.Parameter(torch.randn(3, 3) / 50)}


def _train_norm(m, a, b):
    norm = m.norm
    statistics = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return functional.batch_norm(m.conv(a), *statistics, training=True, eps=norm.eps)


def _resize(m, a, b):
    skip = m.conv(a)
    tall = functional.pad(skip, (0, 0, 1, 2))
    return skip + functional.interpolate(m.valid(tall), size=skip.shape[-2:])


def _into_slice(m, a, b):
    both = torch.zeros_like(torch.cat([a, a]), memory_format=torch.contiguous_format)
    torch.mul(m.linear(a), 0.5, out=both[: a.shape[0]])
    return both[: a.shape[0]] + both[a.shape[0] :]


def _product_into(m, a, b):
    flat = rows(a)
    # Not `empty_like`, whose contents a stage would return if it were cut before the write.
    out = torch.zeros_like(flat, memory_format=torch.contiguous_format)
    return (torch.mm(flat, m.matrix, out=out) * m.gain + 1).view(a.shape) + out.view(a.shape)


def _tiny_scale(m, a, b):
    """In float16, the weight times the scale would be subnormal. The result is still precise."""
    result = functional.linear(a.tanh().half() * 1024, m.matrix.half()) * 1e-6
    return (result.float() * 3e4).to(a.dtype)


def _autocast(m, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        product = a.float() @ m.matrix.float().t()
    return product.to(a.dtype)


def _autocast_convolutions(m, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        result = m.conv(m.conv(a.float()).relu())
    return result.to(a.dtype)


def _no_grad(m, a, b):
    with torch.no_grad():
        result = m.linear(a) * m.gain
    return result + 1  # torch cannot load a block whose results are all unused.


# Outside export, control flow is plain Python. torch's own ops would compile it on every call.


def _cond(m, a, b):
    # The condition is an input, because rounding could tip one that is computed.
    branches = (lambda v: v * m.gain.exp(), lambda v: v + m.gain.flip(0))
    if not torch.compiler.is_exporting():
        return branches[0 if m.flag else 1](_fresh(a))
    return torch.cond(m.flag, *branches, (_fresh(a),))


def _while(m, a, b):
    def body(count, value):
        return count + 1, (value * m.gain.sqrt()).tanh()

    start = torch.zeros((), dtype=torch.int64)
    if not torch.compiler.is_exporting():
        return body(*body(start, _fresh(a)))[1]
    return while_loop(lambda count, value: count < 2, body, (start, _fresh(a)))[1]


def _map(m, a, b):
    def body(row):
        return row * m.gain.sqrt()

    if not torch.compiler.is_exporting():
        return torch.stack([body(row) for row in _fresh(a)])
    if isinstance(a.shape[0], torch.SymInt) and not is_at_least("2.11"):  # map would fix the size.
        return body(_fresh(a))
    return map_rows(body, _fresh(a))


def _fresh(value):
    """torch wants the operands of control flow to be contiguous, and to alias nothing."""
    return value.clone(memory_format=torch.contiguous_format)


def _masked(m, a, b):
    picked = m.gain[(m.gain * m.flag).nonzero()[:, 0]]
    return a + picked.sum() / 3


PLAIN = {
    "sin": Kind(lambda m, a, b: a.sin(), "sin.default"),
    "add": Kind(lambda m, a, b: (a + b) / 2, "add.Tensor"),
    "relu": Kind(lambda m, a, b: a.relu(), "relu.default"),
    "times one": Kind(lambda m, a, b: a * 1, "mul.Tensor"),
    "times minus one": Kind(lambda m, a, b: a * -1, "mul.Tensor"),
    "clone": Kind(lambda m, a, b: a.clone(), "clone"),
    "sort": Kind(lambda m, a, b: a.sort(-1).values, "sort"),
    "halves": Kind(lambda m, a, b: torch.cat(a.split([1, 2], 1)[::-1], 1), "split"),
    "sized": Kind(lambda m, a, b: a + torch.arange(a.shape[2])[:, None] % 2, "arange"),
    "ones": Kind(lambda m, a, b: torch.ones(1, 3, 1, 3, dtype=a.dtype), "ones"),
    "literal": Kind(lambda m, a, b: a * torch.tensor([1, 0.5, -1], dtype=a.dtype), "lift_fresh"),
    "nonzero": Kind(_masked, "nonzero", GAIN),
}
VIEWS = {
    "transpose": Kind(lambda m, a, b: a.transpose(1, 3), "transpose"),
    "transpose twice": Kind(lambda m, a, b: a.transpose(1, 3).permute(0, 3, 2, 1), "permute"),
    "reshape": Kind(lambda m, a, b: a.reshape(-1).view(a.shape), "reshape"),
    "slice": Kind(lambda m, a, b: a[:, 0:3], "alias"),
    "gaps": Kind(lambda m, a, b: torch.cat([a, a.cos()], 3)[..., ::2], "slice"),
    "broadcast": Kind(lambda m, a, b: a[:, :1].expand(a.shape) + b, "expand"),
    "idle cast": Kind(lambda m, a, b: a.to(a.dtype), "aten.to."),
    "idle dropout": Kind(lambda m, a, b: functional.dropout(a, training=False), "dropout"),
}
WRITES = {
    "add_": Kind(lambda m, a, b: a.add_(small(b).cos()), "add_"),
    "halve_": Kind(lambda m, a, b: a.mul_(0.5), "mul_"),
    "relu_": Kind(lambda m, a, b: a.relu_(), "relu_"),
    "channel_": Kind(lambda m, a, b: (a[:, 1].fill_(0.75), a)[1], "fill_"),
    "scale_": Kind(lambda m, a, b: m.linear(a).mul_(m.gain), "mul_", LINEAR | GAIN),
}
OUT_WRITES = {
    "copy out": Kind(lambda m, a, b: (torch.mul(a.sin(), 1, out=a), b.cos())[1], "mul.out"),
    "slice out": Kind(_into_slice, "mul.out", LINEAR),
    "product out": Kind(_product_into, "mm.out", MATRIX | GAIN),
}
LAYERS = {
    "linear": Kind(lambda m, a, b: m.linear(a), "linear", LINEAR),
    "shared linear": Kind(lambda m, a, b: m.shared(a) * 0.5, "linear"),
    "scale": Kind(lambda m, a, b: m.linear(a) * m.gain - 0.5, "sub", LINEAR | GAIN),
    "product": Kind(lambda m, a, b: (rows(a) @ m.matrix.t() + 1).view(a.shape), "matmul", MATRIX),
    "conv": Kind(lambda m, a, b: m.conv(a), "conv2d", CONV),
    "pool": Kind(lambda m, a, b: functional.max_pool2d(m.conv(a).relu_(), 3, 1, 1), "pool", CONV),
    "gate": Kind(lambda m, a, b: a * functional.adaptive_avg_pool2d(b, 1).tanh(), "adaptive"),
}
NORMS = {
    "conv norm": Kind(lambda m, a, b: m.norm(m.conv(a)), "batch_norm", CONV | NORM),
    "up norm": Kind(lambda m, a, b: m.norm(m.up(a)), "conv_transpose2d", UP | NORM),
    "linear norm": Kind(
        lambda m, a, b: m.norm(m.linear(rows(a))).view(a.shape), "batch_norm", LINEAR | ROW_NORM
    ),
    "training norm": Kind(_train_norm, "batch_norm", CONV | NORM),
}
PADDING = {
    "pad": Kind(
        lambda m, a, b: m.valid(functional.pad(m.conv(a), (1, 1, 1, 1))), "pad", CONV | VALID_CONV
    ),
    "resize": Kind(_resize, "upsample", CONV | VALID_CONV),
}
LOW_PRECISION = {
    "tiny scale": Kind(_tiny_scale, "linear", SMALL_MATRIX),
    "autocast conv": Kind(_autocast_convolutions, "wrap_with_autocast", CONV),
    "autocast": Kind(_autocast, "wrap_with_autocast", MATRIX),
}
RANDOM = {
    "noise": Kind(lambda m, a, b: a + torch.rand_like(a), "rand_like"),
    "random": Kind(lambda m, a, b: torch.rand(1, 3, 1, 3).to(a.dtype), "rand.default"),
    "dropout": Kind(lambda m, a, b: functional.dropout(a, 0.25, training=True), "dropout"),
}
CONTROL_FLOW = {
    "cond": Kind(_cond, "cond", GAIN),
    "while": Kind(_while, "while_loop", GAIN),
    "map": Kind(_map, "map_impl", GAIN),
    "no_grad": Kind(_no_grad, "wrap_with_set_grad_enabled", LINEAR | GAIN),
}
STEPS = {
    **PLAIN,
    **VIEWS,
    **WRITES,
    **OUT_WRITES,
    **LAYERS,
    **NORMS,
    **PADDING,
    **LOW_PRECISION,
    **RANDOM,
    **CONTROL_FLOW,
}
