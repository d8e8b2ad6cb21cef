"""Answering problems: votes, stopping rules, risk control and the reasoning loop."""
