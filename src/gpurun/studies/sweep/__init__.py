"""Runs many trials through an executor, and ranks their settings."""
