"""One adapter for each outside layout."""
