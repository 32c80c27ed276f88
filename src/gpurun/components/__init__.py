"""Finds the installed components, the core's own among them. Imports no torch."""
