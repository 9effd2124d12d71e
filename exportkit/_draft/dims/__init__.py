"""Findings for code that does not accept every declared size, which have the kind `guard_added`."""
