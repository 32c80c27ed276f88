"""TOML + overrides + Registry -> one frozen Experiment, and loading the user's code. No torch."""
