"""All that a plugin sees. Nothing here imports torch."""
