"""The signals, and the spans of tokens that they are pooled over."""
