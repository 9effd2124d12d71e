"""The private ops of the kernel libraries in torch, and seeing that a weight was written."""
