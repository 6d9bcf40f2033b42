"""Shared test helpers: a NumPy interpreter, batches of layers, and a strict C caller."""
