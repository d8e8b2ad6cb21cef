"""Where a model runs: memory budgets, workers and Ray."""
