"""Selects each microkernel's tile, and the loops that call it."""
