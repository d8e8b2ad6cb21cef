"""The reasoning loop of `solve --strategy loop`, and its comparison with plain sampling."""
