"""Real tensors: copying, comparing and restoring them, and how they lie in memory."""
