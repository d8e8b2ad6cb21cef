"""Replaying traces through a model, into a store."""
