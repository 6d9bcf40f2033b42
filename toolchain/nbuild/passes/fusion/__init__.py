"""Merges elementwise operations into their neighbors."""
