"""One suite for every backend. Each value of a module's `FAMILIES` adds layers to a batch."""
