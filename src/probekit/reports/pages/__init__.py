"""The kinds of page, each beside its template."""
