"""Computes a split's loss and metrics."""
