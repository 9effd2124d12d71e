"""Completing the `users` of the nodes in a graph that torch has exported.

Around a block such as `no_grad`, torch cuts the graph into stretches and inlines them again. If a
stretch has one result, that node then lacks its users in the stretch. One of them may be a view
through which the result is written.
"""

from __future__ import annotations

from weakref import WeakSet

from torch.fx import Graph

_complete: WeakSet[Graph] = WeakSet()


def complete_users_(graph: Graph) -> None:
    """List each node among the users of its inputs. Only the first call reads the graph."""
    if graph not in _complete:
        for node in graph.nodes:
            for source in node.all_input_nodes:
                source.users.setdefault(node)
        _complete.add(graph)
