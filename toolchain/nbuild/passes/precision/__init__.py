"""Chooses floating-point storage types and fast-math flags."""
