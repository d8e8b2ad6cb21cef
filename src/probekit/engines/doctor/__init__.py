"""`doctor`: check and time a model on this hardware."""
