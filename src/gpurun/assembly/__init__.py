"""Experiment -> everything built, checked and on its device. Writes nothing."""
