"""Finding the regions of a graph that repeat, and replacing them by calls of one body.

The copies of a region are held as columns: a column has one node from each copy, and all its
nodes play the same part.

    labels     what must be equal for two nodes to be in one column
    order      which nodes must run after which
    facts      the two, looked up once for a graph
    growth     from one column to all the columns around it
    boundary   from columns to groups that a call can stand for
    search     choosing the groups that save most
    outline    replacing a group by calls
"""
