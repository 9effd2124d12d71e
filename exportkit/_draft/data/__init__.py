"""Findings for code that depends on the values in tensors, which have the kind `data_dependent`."""
