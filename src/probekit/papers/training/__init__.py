"""Data builders, rewards and rollouts for the papers' recipes. TRL does the training."""
