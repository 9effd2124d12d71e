"""`export`, which prepares a call for `torch.export.export` and repairs the result."""
