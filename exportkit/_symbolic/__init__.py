"""Arithmetic on sizes that are not known yet. Nothing here imports torch."""
