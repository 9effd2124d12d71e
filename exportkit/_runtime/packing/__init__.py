"""Running linear layers and convolutions on weights that are packed for the CPU's kernels.

`find.py` marks the layers of a graph, `layers.py` runs one of them on a kernel from `kernels.py`,
and `graphs.py` puts the layers in a copy of the graph. `watch.py` sees when a weight changes.
"""

PACKED = "packed"
"""The key in `meta` of a runner's graph. Its value is plain data, for `layers.PackedLayer`."""
