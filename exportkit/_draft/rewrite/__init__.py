"""Rewriting the source of one function so that it exports and still does the same for every input.

Nothing here runs the model. `api.py` picks the rewrite for a line, from `numbers.py`, `branches.py`
and `loops.py`. Those edit a `Snippet`, and learn about variables from `flow.py` and `sorts.py`.

A *turn* is one iteration of a loop. The *head* of a statement is the part that is not in one of its
blocks. The *sort* of a value is a rough type, such as an int or a tensor of floats. The *origin* of
a line is the line of the user's file that it came from or was written for.
"""
