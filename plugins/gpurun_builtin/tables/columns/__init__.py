"""Reads a grid's columns (column.py), and tells numbers, categories, dates and groups apart."""
