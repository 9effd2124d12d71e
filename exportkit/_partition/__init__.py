"""Splitting one program into stages, which are programs that run one after another."""
