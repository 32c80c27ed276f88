"""Imports, copies and sends the user's code and objects. Imports no torch."""
