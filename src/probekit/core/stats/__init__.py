"""AUC, calibration, shares and their intervals. Nothing here needs torch."""
