"""Findings for code that does not accept every declared size."""
