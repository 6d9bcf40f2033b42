"""Rewrites a kernel's elementwise expression into operators that have a vector form."""
