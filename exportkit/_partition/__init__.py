"""Cutting one program into several: the stages of a pipeline, or the parts for a back end."""
