"""torch's private names for pytrees, and the registries that a class must join."""

from exportkit._torch.trees import constant_node as constant_node
