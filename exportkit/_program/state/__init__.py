"""A program's state: the parameters, buffers, constants and custom objects that it holds."""
