"""Models that take an index through a chain of integer ops, and then into an indexing op."""

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

ROWS = 6

# Each takes the model, the input `ids` of shape [n, 3], and a number.
STARTS = {
    "ids": lambda m, ids, k: ids,
    "column": lambda m, ids, k: ids[:, k % 3],
    "columns": lambda m, ids, k: ids[:, k % 3 :],
    "rows": lambda m, ids, k: ids[k % 2 :],
    "unbind": lambda m, ids, k: ids.unbind(1)[k % 3],
    "arange": lambda m, ids, k: torch.arange(ids.shape[0]),
    "falling": lambda m, ids, k: torch.arange(ids.shape[0], 0, -1),
    "distances": lambda m, ids, k: torch.arange(ids.shape[0])[:, None] - torch.arange(ids.shape[0]),
    "positions": lambda m, ids, k: m.positions[: ids.shape[0]],
    "stored": lambda m, ids, k: m.shuffled,
    "size": lambda m, ids, k: torch.full((2,), ids.shape[0]),
    "counts": lambda m, ids, k: (ids != k).long().cumsum(0),
    "argmax": lambda m, ids, k: ids.argsort(dim=0, stable=True),
}


def _along_rows(x):
    return torch.arange(x.shape[0]).view(-1, *[1] * (x.dim() - 1))


def _written_through_a_view(x, k):
    copy = x.clone()
    copy[:1].add_(k)
    return copy


def _read_after_a_write(x, k):
    copy = x.clone(memory_format=torch.contiguous_format)
    view = copy.view(-1)
    copy.sub_(k)
    return view


STEPS = {
    "add": lambda x, k: x + k,
    "sub": lambda x, k: x - k,
    "rsub": lambda x, k: k - x,
    "alpha": lambda x, k: torch.sub(x, torch.ones_like(x), alpha=k),
    "mul": lambda x, k: x * k,
    "square": lambda x, k: x * x,
    "neg": lambda x, k: -x,
    "abs": lambda x, k: x.abs(),
    "floor": lambda x, k: x // (abs(k) + 1),
    "trunc": lambda x, k: torch.div(x, abs(k) + 1, rounding_mode="trunc"),
    "remainder": lambda x, k: x % (abs(k) + 1),
    "fmod": lambda x, k: x.fmod(abs(k) + 1),
    "and": lambda x, k: x & abs(k),
    "clamp": lambda x, k: x.clamp(min(k, 0), abs(k)),
    "at least": lambda x, k: x.clamp(min=k),
    "at most": lambda x, k: x.clamp(max=k),
    "relu": lambda x, k: x.relu(),
    "minimum": lambda x, k: torch.minimum(torch.full_like(x, abs(k)), x),
    "where below": lambda x, k: torch.where(x < k, x, 0),
    "where inside": lambda x, k: torch.where((x >= 0) & (x < k), x, 1),
    "where wraps": lambda x, k: torch.where(x < 0, x + abs(k), x),
    "masked_fill": lambda x, k: x.masked_fill(x == k, 0),
    "cumsum": lambda x, k: x.cumsum(0),
    "sum": lambda x, k: x.sum(0, keepdim=True),
    "cat": lambda x, k: torch.cat([x, torch.full_like(x, abs(k))]),
    "pad": lambda x, k: functional.pad(x, (1, 0), value=abs(k)),
    "plus positions": lambda x, k: x + _along_rows(x),
    "plus size": lambda x, k: x + x.shape[0],
    "first": lambda x, k: x[:2],
    "last": lambda x, k: x[-2:],
    "rest": lambda x, k: x[1:],
    "flip": lambda x, k: x.flip(0),
    "transpose": lambda x, k: x.transpose(0, -1),
    "expand": lambda x, k: x[None].expand(2, *x.shape),
    "flatten": lambda x, k: x.flatten(),
    "int32": lambda x, k: x.int(),
    "int8": lambda x, k: x.to(torch.int8),
    "uint8": lambda x, k: x.to(torch.uint8),
    "float": lambda x, k: (x.clamp(-50, 50).float() / 2).long(),
    "log": lambda x, k: torch.where(x < 2, 0, x.float().log2().long()),
    "in place": lambda x, k: x.clone().add_(k),
    "write a view": _written_through_a_view,
    "read a view": _read_after_a_write,
}


def _scores(index, table):
    return table[:, 0].expand(index.shape[0], -1)


def _source(index, table):
    return torch.ones(index.shape[0], *table.shape[1:])


# Each takes a flat index and a table of shape [rows, 2].
ENDS = {
    "embedding": lambda i, t: functional.embedding(i, t),
    "embedding_bag": lambda i, t: functional.embedding_bag(i, t, torch.tensor([0]), mode="sum"),
    "index": lambda i, t: t[i],
    "second axis": lambda i, t: t.T[:, i],
    "index_select": lambda i, t: t.index_select(0, i),
    "gather": lambda i, t: t.gather(0, i[:, None]),
    "scatter": lambda i, t: t.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda i, t: t.clone().scatter_add_(0, i[:, None], _source(i, t)),
    "scatter_reduce": lambda i, t: t.scatter_reduce(0, i[:, None], _source(i, t), "amax"),
    "index_put": lambda i, t: t.clone().index_put_((i,), _source(i, t)),
    "index_add": lambda i, t: t.index_add(0, i, _source(i, t)),
    "index_copy": lambda i, t: t.clone().index_copy_(0, i, _source(i, t)),
    "index_fill": lambda i, t: t.index_fill(0, i, 1.0),
    "take": lambda i, t: t[:, 0].take(i),
    "put": lambda i, t: t[:, 0].put(i, _source(i, t)[:, 0]),
    "one_hot": lambda i, t: functional.one_hot(i, ROWS),
    "cross_entropy": lambda i, t: functional.cross_entropy(_scores(i, t), i, reduction="sum"),
    "nll_loss": lambda i, t: functional.nll_loss(
        _scores(i, t), i, ignore_index=-2, reduction="sum"
    ),
}


class Chain(nn.Module):
    def __init__(self, start, steps, end, table_is_input=False):
        super().__init__()
        self.start, self.steps, self.end = start, steps, end
        self.table_is_input = table_is_input
        self.table = nn.Parameter(torch.arange(2.0 * ROWS).view(ROWS, 2))
        self.register_buffer("positions", torch.arange(16))
        self.register_buffer("shuffled", torch.tensor([3, 0, 5, 1]))

    def forward(self, ids, rows):
        name, number = self.start
        index = STARTS[name](self, ids, number)
        for name, number in self.steps:
            index = STEPS[name](index, number)
        return ENDS[self.end](index.long().flatten(), rows if self.table_is_input else self.table)

    def exported(self, dtype=torch.int64):
        example = torch.zeros(5, 3, dtype=dtype), torch.ones(7, 2)
        return torch.export.export(self, example, dynamic_shapes=[{0: Dim.AUTO}] * 2)
