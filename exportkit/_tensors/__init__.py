"""Copying, comparing and restoring real tensors, and reading how tensors lie in memory."""
