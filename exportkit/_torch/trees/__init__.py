"""torch's private names for pytrees, and the registries that a class must join."""
