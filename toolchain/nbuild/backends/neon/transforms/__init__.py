"""Graph rewrites: legalization, and the algorithms that can implement an operation."""
