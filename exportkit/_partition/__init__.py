"""Cutting one program into several: the stages of a pipeline, or the parts for a back end.

`api.py` is the map for stages, and `parts/` has the parts. Both use `pieces.py` and `guards.py`.
"""
