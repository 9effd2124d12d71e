"""Comparing two contracts: whether the callers of the old one can move to the new one."""
