"""The types that nodes record in `meta["val"]`: reading them, and updating them after an edit.

A node's type is a fake tensor, which has a dtype, device, sizes and strides but no data, or a
number, or a tuple of those. "The example" means the inputs with which the graph was traced.
"""
