"""Ready predicates, which tell whether a smaller graph still fails in the same way."""
