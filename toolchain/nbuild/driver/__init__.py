"""The compiler driver: from a model and options to a bundle."""
