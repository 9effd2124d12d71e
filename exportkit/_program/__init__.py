"""Reading and editing a whole `ExportedProgram`: its signature, names, metadata and state."""
