"""Contracts in files: our JSON format, and what an archive records. None of it imports torch."""
