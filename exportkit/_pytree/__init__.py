"""Registering classes as pytree nodes, and reading the signatures of models."""
