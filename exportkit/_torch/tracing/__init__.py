"""torch's private names for taking part in a trace."""
