"""Immutable descriptions of what each microkernel computes.

`schedule.tiling` selects their tiles, `cost_model` estimates their cycles, `packing` lays out their
constants and `codegen` prints them.
"""
