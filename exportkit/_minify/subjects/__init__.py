"""Turning a graph module or a program into a case, and a case back into the same kind."""
