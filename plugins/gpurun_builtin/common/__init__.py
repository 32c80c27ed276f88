"""What several of the built-in plugins share."""
