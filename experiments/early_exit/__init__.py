"""The study of a probe that tells a model when to stop thinking. README.md has its protocol."""
