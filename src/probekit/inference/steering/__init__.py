"""The causal test: sampling with a probe's direction added or ablated."""
