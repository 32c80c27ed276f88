"""Listing, choosing, using and diagnosing devices."""
