"""The cuda backend.

`backend` is the entry point. `facts` gathers what the machine says about CUDA, and `causes` turns
that into findings. `settings`, `memory` and `graphs` serve a run, and import torch at once.
"""
