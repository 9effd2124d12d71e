"""Tools for a whole ExportedProgram."""
