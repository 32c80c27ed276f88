"""Turns a file of any format into a `Grid` of cells as text. The way in is grid.py."""
