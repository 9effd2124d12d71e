"""`summarize`: what a program costs at given sizes, worked out from its recorded types.

`sizes.py` gives each symbol a number. `calls.py` runs single calls on fake tensors of those sizes,
`tally.py` adds their costs up over the graph and its bodies, and `weights.py` measures the state.
"""
