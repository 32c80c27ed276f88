"""Reads a TOML file and its overrides into one frozen Experiment. Imports no torch."""
