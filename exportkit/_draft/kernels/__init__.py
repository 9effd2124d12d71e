"""Findings for custom ops whose fake kernel is missing or wrong."""
