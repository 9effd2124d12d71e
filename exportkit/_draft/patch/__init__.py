"""`DraftResult.patch`: rewriting a model's files until it exports, and testing each rewrite.

`search.py` is the loop. A *revision* is the files' text with some fixes in it (`revision.py`).
It is run in the place of the user's functions (`running.py`), and compared with the original model
on *trials*, which are calls that take different paths through the code (`trials.py`).
"""
