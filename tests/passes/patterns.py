"""Patterns that must be found in the graph of their own function, with arguments for each."""

import math

import torch
from torch import randn
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.support.programs import assert_same, module_of

X = randn(2, 5, 4)


def linear_gelu(x, w, b):
    return functional.gelu(functional.linear(x, w, b))


def rms_norm(x, weight, eps):
    h = x.to(torch.float32)
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def gated(x):
    a, b = x.chunk(2, -1)
    return a * b.sigmoid()


def add_norm(x, y, w, b):
    total = x + y
    return total, functional.layer_norm(total, w.shape, w, b)


def heads(x):
    batch, length, _ = x.shape
    return x.view(batch, length, 2, -1).transpose(1, 2).contiguous().sin()


def attention(q, k, v):
    return torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)), -1) @ v


def convolution(x, w, b, stride, padding, dilation, groups):
    return functional.conv2d(x, w, b, stride, padding, dilation, groups).relu()


def batch_norm(x, mean, variance, w, b, eps):
    return functional.relu(functional.batch_norm(x, mean, variance, w, b, eps=eps))


def projections(x, first, second):
    return functional.linear(x, first), functional.linear(x, second)


# The first argument is the program's input, and the others are its constants.
CASES = {
    "batch of matrices": (linear_gelu, X, randn(3, 4), randn(3)),
    "matrix": (linear_gelu, X[0], randn(3, 4), randn(3)),
    "no bias": (linear_gelu, X, randn(3, 4), None),
    "transposed": (linear_gelu, randn(2, 4, 5).mT, randn(3, 4), randn(3)),
    "string": (lambda x, kind: functional.gelu(x, approximate=kind), X, "tanh"),
    "convolution": (convolution, randn(2, 4, 6, 6), randn(2, 2, 3, 3), randn(2), 2, 1, 1, 2),
    "batch norm": (batch_norm, X.mT, randn(4), randn(4).abs(), randn(4), randn(4), 1e-3),
    "idle casts": (rms_norm, X, randn(4), 1e-6),
    "casts": (rms_norm, X.half(), randn(4).half(), 1e-6),
    "slices": (rotate_half, X),
    "chunks": (gated, X),
    "inner result": (add_norm, X, randn(4), randn(4), randn(4)),
    "sibling results": (projections, X, randn(3, 4), randn(2, 4)),
    "dynamic view": (heads, X),
    "attention": (attention, randn(2, 3, 5, 4), randn(3, 6, 4), randn(3, 6, 4)),
    "fused attention": (lambda q: functional.scaled_dot_product_attention(q, q, -q), X[:, None]),
    "idle dropout": (lambda x: functional.dropout(x.sin(), 0.1, False) + 1, X),
    "masks": (lambda x: torch.where(x > 0, x, 0.0).masked_fill(x > 1, -math.inf), X),
    "factory": (lambda x: x + torch.arange(x.shape[0], device=x.device)[:, None, None], X),
    "named result": (lambda x, dim: x.max(dim).values, X, 1),
    "Python function": (lambda x: functional.normalize(x, dim=-1), X),
    "list": (lambda x, shape: x.transpose(1, 2).reshape(shape), X, [-1, 5]),
    "einsum": (lambda x, w: torch.einsum("bnd,ed->bne", x, w), X, randn(3, 4)),
    "indices": (lambda ids, w: functional.embedding(ids, w) * 2, X[..., 0].gt(0).long(), X[0]),
}


def assert_found(name, decompose):
    """The pattern's place is taken by its negation, which shows that it got the right arguments."""
    pattern, x, *constants = CASES[name]

    def negated(*arguments):
        return pytree.tree_map(torch.neg, pattern(*arguments))

    model = module_of(lambda self, x: pattern(x, *constants))
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    program = program.run_decompositions() if decompose else program
    result = ek.replace_pattern(program, pattern, negated)
    longer = torch.cat([x, x, x])
    longer = longer if x.is_contiguous() else longer.mT.contiguous().mT
    assert_same(result.module()(longer), negated(longer, *constants))
