"""What a run decides from its data and its model before the first step.

A new run decides a `Setup` (deciding.py) and stores it (stored.py). A resume and `predict` read it.
"""
