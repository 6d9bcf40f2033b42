"""The artifact of a build: a directory with a program, a library, C sources and a report."""
