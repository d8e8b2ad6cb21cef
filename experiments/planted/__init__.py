"""One telling sentence in a long text: can a probe find it? README.md has the protocol."""
