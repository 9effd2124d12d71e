"""Holding a call to a plan: a fast answer of yes or no, and the reasons for a no."""
