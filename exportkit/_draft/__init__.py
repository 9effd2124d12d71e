"""`draft_export`, which reports every export problem of a model in one run.

A *draft* is a trace in which each op also runs on the example's real values, so that the trace can
go on where a plain export stops. A *finding* is one problem, with its line and a fix.
"""
