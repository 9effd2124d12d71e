"""The types that nodes record in `meta["val"]`: reading them, and keeping them true."""
