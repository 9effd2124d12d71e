"""The `exportkit` command."""
