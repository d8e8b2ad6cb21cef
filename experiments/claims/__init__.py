"""The papers' claims, tested with SmolLM3. README.md has the protocols."""
