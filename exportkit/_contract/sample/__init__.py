"""Making calls that a contract accepts."""
