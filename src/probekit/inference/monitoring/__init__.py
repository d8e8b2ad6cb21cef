"""A trained probe's score while the model writes."""
