"""The check in C. It only ever says "certainly good", and leaves all else to the check in Python.

`lower.py` turns the steps of a plan into instructions, and `machine.c` runs them. `api.py` picks
between that and the generated Python.
"""
