"""The arrays and images that users pass to a model, and the files that store them."""
