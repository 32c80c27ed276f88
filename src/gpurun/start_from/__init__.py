"""Gives a new run an earlier run's weights, and warns where they do not suit its data."""
