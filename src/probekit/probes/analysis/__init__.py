"""Confidence, geometry, and comparisons between runs."""
