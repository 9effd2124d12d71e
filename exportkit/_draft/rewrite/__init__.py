"""Rewriting the source of one function so that it exports and still does the same for every input.

Nothing here runs the model. `api.py` picks the rewrite for a line, from `numbers.py`, `branches.py`
and `loops.py`. Those edit a `Snippet`, and learn about variables from `flow.py` and `sorts.py`.
"""
