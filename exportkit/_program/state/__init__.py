"""A program's parameters, buffers, constants and custom objects."""
