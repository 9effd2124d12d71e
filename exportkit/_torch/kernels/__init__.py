"""The private ops of the kernel libraries that torch is built with."""
