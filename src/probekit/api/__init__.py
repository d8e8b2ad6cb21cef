"""The public functions. Each is a signature and a docstring: the checks and the work are in the packages."""
