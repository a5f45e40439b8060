"""The loop that schedules requests, runs the model and hands out results."""
