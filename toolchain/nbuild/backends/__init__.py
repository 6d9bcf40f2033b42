"""Backends lower operations to stages. Each is a subpackage here, or comes from a plug-in."""
