"""Reducing a failing graph to the few ops that matter.

A subject becomes a `Case`. The `search` proposes smaller cases, which `removal` and `bodies` make,
and the `Judge` shows each to the predicate as the subject's own kind.
"""
