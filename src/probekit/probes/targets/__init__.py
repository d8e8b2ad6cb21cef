"""Probes of a number, or of several classes."""
