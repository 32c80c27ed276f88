"""Starts, records, stops and resumes runs."""
