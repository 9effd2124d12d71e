"""torch's private names for watching a trace, and for running its ops on real values."""
