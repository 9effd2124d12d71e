"""Edits of a plain fx graph: inlining, splitting and replacing."""
