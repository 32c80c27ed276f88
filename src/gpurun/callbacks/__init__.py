"""Calls a run's callbacks, and has the core's own: early stopping, plateaus and profiling."""
