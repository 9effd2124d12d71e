"""Dataclasses, key paths and signatures."""
