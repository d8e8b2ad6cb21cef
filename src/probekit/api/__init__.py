"""The public functions. Each names its options and its job: the checks and the work are in the packages."""
