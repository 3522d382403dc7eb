"""Model runners: each runs the steps of one model, on state pools of its own."""
