"""Drafts an experiment from a training script, and proves it against the script's first steps."""
