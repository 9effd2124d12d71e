"""Finding the limits that a graph's indexing ops put on its inputs, without torch.

`graph.py` is the form in which live programs and archives give their graphs. `flow.py` turns that
into *terms*, and `lookups.py` says what each indexing op needs of its index. `bounds.py` follows
values forward, to prove that need. `demands.py` follows what is left of it back to the inputs.
`unguarded/` has the sizes that an op needs, where torch has no guard for them.
`analysis.py` runs them, and sorts what they find:

- A limit is *certain* if a call that breaks it is sure to crash.
- A limit is *safe* if the op is sure not to crash for a call that meets all such limits.
- An op is *unproven* if no limits were found that make it safe.
"""
