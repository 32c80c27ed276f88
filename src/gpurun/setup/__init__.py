"""Decides what a new run's file leaves open, such as its task and loss, and stores that."""
