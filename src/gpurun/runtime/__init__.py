"""Prepares the process for a run: its device, threads and random generators."""
