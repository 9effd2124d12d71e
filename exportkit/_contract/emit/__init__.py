"""A contract as a file for another host, with a file here for each kind. None imports torch."""
