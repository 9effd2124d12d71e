"""Finding the parts of a graph that repeat, and replacing them by calls of one shared body.

A *region* is a set of nodes that one call could replace, such as a transformer layer. Regions that
compute the same thing are *copies* of each other. Two nodes *match* if they have the same *label*,
which is a text made of the op, its constant arguments, and the types of its operands and result.

Picture the copies as a table with a row for each. A *column* is then a tuple with the matching node
from every copy, such as the first `linear` of every layer. The search works on whole columns.

    api         The pass and its two steps.
    labels      Computes the label of a node, and the hash of a body.
    facts       Holds the labels of one graph, and the nodes that must run after each node.
    candidates  Grows a *candidate*, a table of matching nodes, from one column, its *seed*.
    groups      Splits a candidate into *groups*: tables whose regions calls can safely replace.
    search      Picks the seeds, and chooses the groups that save the most ops.
    outline     Builds the body of each group, and replaces its regions by calls.
"""
