"""Ways to compute a step. Each accepts a learner, or declines with a reason.

choice.py picks one, and supported.py lists what each fast one supports.

- eager.py is plain autograd, and own_step.py calls the user's step function.
- dense.py needs no autograd: dense_layers.py recognises the layers, and backprop.py computes them.
  stacked.py takes that step for many seeds at once.
- graph.py replays a captured step, with fused_update.py, guards.py and host_work.py.

static_models.py and forward_reader.py prove that a model does the same on every step, which dense,
graph and the channels-last layout (layout.py) rely on.
"""


class Declined(Exception):
    """The reason why an engine cannot, or not safely, train this learner."""


class Fixable(Declined):
    """A reason that the user can take away by changing one line."""
