"""Training probes, and measuring them honestly. `docs/method.md` gives the protocol."""
