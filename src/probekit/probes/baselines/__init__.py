"""What a probe has to beat: cheaper predictors, trained on the same splits as the probe."""
