"""How saved files spell constants, classes and notes. Nothing here imports torch."""
