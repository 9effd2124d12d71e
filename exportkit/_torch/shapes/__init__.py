"""torch's private names for fake tensors, symbolic sizes and declared dims."""
