"""Running a program only on calls that its contract accepts.

`module` puts the pieces together: `call_check` checks a call, `layers` holds the weights, and
`runner` runs the graph. `limit_check` refuses the calls that would crash on an index.
`guards` does the same job in front of other runtimes.
"""
