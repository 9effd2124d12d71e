"""`partition`, which groups the nodes that a back end supports into programs called parts.

`rules.py` says which nodes may be in a part, `phases.py` groups them, and `borders.py` works out
what each part takes and returns. `plan.py` repeats these until no part breaks a rule. `graphs.py`
writes the graphs, and `link.py` puts compiled parts in their place.
"""
