"""Private torch names and differences between torch versions, one module a topic."""
