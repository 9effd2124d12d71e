"""What nodes do besides computing a result: mutating, aliasing, using randomness, asserting."""
