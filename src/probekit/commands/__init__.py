"""The public functions. Each takes the options of the command of the same name."""
