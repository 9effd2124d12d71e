"""Which operand feeds which placeholder, against the shapes that torch traced each body with."""

import pytest
import torch
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows

from exportkit._graph.bodies import bodies_of
from tests.support.programs import module_of


def a_cond(self, x, w):
    return torch.cond(w.sum() > 0, lambda: x * w, lambda: x + w)


def a_while_loop(self, x, w):
    return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + w,), (x,))


def a_map(self, x, w):
    return map_rows(lambda row, w: row * w, x, w)


def a_scan(self, x, w):
    return scan(lambda total, row: (total + row * w, row.sin()), torch.zeros(2), x)


def an_associative_scan(self, x, w):
    return torch.ops.higher_order.associative_scan(lambda a, b: [a + b], [x], ())


@pytest.mark.parametrize(
    ("forward", "carried", "sliced"),
    [
        (a_cond, 0, []),
        (a_while_loop, 1, []),
        (a_map, 0, [0]),
        (a_scan, 1, [1]),
        (an_associative_scan, 1, [0, 1]),
    ],
)
def test_a_placeholder_has_the_shape_of_its_operand_or_of_a_slice(forward, carried, sliced):
    graph = torch.export.export(module_of(forward), (torch.ones(3, 2), torch.ones(2))).graph
    (bodies,) = filter(None, map(bodies_of, graph.nodes))
    for body in bodies:
        assert body.feeds
        assert (body.carried, list(body.sliced)) == (carried, sliced)
        for position, (placeholder, operand) in enumerate(body.feeds.items()):
            shape = operand.meta["val"].shape
            assert placeholder.meta["val"].shape == (shape[1:] if position in sliced else shape)
