"""Finds out what a model's outputs mean: where their classes are, and whether they are logits.

The way in is `OutputReader`, in reader.py. Its rules are frozen: a case that they leave in doubt
should ask for `train.outputs`, and not get a rule of its own.
"""
