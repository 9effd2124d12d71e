"""Cutting one program into several."""
