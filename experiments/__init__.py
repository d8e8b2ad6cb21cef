"""The runs behind the manual's figures: the parts of them that no command does."""
