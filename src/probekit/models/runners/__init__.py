"""The two ways to run tokens through a network, and the choice between them."""
