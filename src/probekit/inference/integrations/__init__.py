"""A `Scorer` in the form that another library takes."""
