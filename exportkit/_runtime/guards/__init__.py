"""Guards for the runtimes that we cannot look into, with a file for each. `api` picks one."""
