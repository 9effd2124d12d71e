"""Passes from ExportedProgram to ExportedProgram, one a file."""
