"""Times contenders side by side, each in its own process."""
