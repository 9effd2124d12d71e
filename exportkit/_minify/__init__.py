"""`minify`: reducing a failing graph to the few ops that matter.

The subject is the graph module or program that the user passes. The predicate is their function
that says whether a graph fails. A case is a graph with flat, real inputs. The subject becomes the
first case (`subjects/`). `search` proposes smaller ones, which `removal` and `bodies` build.
`judge` turns each into a candidate, a graph of the subject's kind, and asks the predicate about it.
"""
