"""`compare`: finding the op at which a back end or another program departs from a program.

The program is the *reference*. `backend.py` or `matching.py` finds the other side's value for each
of its nodes. `replay.py` then runs the reference twice. The plain run gives each node's *error*.
In the *forced* run every op is given the other side's operands, so what still differs is the op's
*own error*. `blame.py` decides which own error is more than rounding, and `outcomes.py`
compares what the two calls returned and wrote.
"""
