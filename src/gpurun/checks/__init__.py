"""Finds before the first step what would fail later, or be silently wrong."""
