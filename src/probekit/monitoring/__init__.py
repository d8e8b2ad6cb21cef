"""A trained probe at work: live scores, votes and stopping rules."""
