"""The plan, solve, verify and correct loop."""
