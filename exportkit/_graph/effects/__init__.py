"""What nodes do besides computing a result: writing, aliasing, drawing and asserting."""
