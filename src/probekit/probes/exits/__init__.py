"""When to stop thinking: the exit probe and its rivals, each calibrated to the same risk."""
