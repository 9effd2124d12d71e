"""Reading a spec from a live program, or from an archive without importing torch."""
