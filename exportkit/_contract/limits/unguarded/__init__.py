"""The sizes that an op needs, where torch records no guard for them."""
