"""Tools for plain fx graphs."""
