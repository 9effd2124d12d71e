"""Findings for custom ops whose fake kernel is missing or wrong.

An op's *real kernel* computes its results. Its *fake kernel* gives only their shapes, dtypes and
devices, and export traces with that.
"""
