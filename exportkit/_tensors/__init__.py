"""Real tensors: copying them, and how they lie in memory."""
