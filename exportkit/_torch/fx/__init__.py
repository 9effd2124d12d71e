"""The private parts of fx: the names of nodes, and the code that it generates for a graph."""
