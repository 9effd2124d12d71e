"""The files that models are shipped in: what each says of its inputs, and a contract inside it.

Nothing here imports torch or a runtime.
"""
