"""The passes, each of which takes an `ExportedProgram` and returns a new one.

Each pass has a file or folder of its own, and so has each step that only `prune` or `freeze` runs.
`framework/runner.py` shows how to write one.
"""
