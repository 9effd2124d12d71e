"""Writing a failing graph as a script that needs only torch."""
