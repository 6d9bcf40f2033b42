"""Chooses the memory order of tensors."""
