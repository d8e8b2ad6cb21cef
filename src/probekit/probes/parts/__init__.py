"""Labels on the parts of a response: its steps, or the tokens of its spans."""
