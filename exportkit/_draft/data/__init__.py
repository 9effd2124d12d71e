"""Findings for code that depends on the values in tensors."""
