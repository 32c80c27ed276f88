"""Many runs at once: bench and sweep."""
