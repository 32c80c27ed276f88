"""Builds the model and its loss, and saves and restores their state."""
