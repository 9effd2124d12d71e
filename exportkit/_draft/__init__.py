"""Draft export: every export problem in one run."""
