"""Loads a data set, and turns its rows into batches on the device."""
