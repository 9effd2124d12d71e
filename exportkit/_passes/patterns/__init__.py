"""`replace_pattern`, which finds what a function computes in a graph, and puts in another.

The ops that a function runs depend on the types of its arguments: decomposed, `linear` is an
`addmm` for a matrix, and has two views around that for a batch. So a pattern can be traced only
once its inputs are known, and the search goes backward, one Python call at a time, to find them.

    sketch       Lists the Python calls that the pattern makes, without running any.
    guesses      Offers arguments for one such call, from the values near a node.
    templates    Traces calls on fake values, and tests whether the ops are those of the graph.
    search       Finds the inputs with those three, and then tests the whole pattern on them.
    hazards      Declines a match whose nodes cannot be run at one point.
    replacement  Traces the replacement, checks its types, and copies it into the graph.
    sizes        Checks the replacement at other sizes than the example's.
"""
