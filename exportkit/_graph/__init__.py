"""Reading, copying, running and editing plain fx graphs. Whole programs belong in `_program`."""
