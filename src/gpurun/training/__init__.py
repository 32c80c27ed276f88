"""Builds a run, and has its loop. Nothing here prints or writes a file."""
