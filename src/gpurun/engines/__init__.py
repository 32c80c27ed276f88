"""Ways to compute a step. Each accepts a learner, or declines with a reason."""


class Declined(Exception):
    """The reason why an engine cannot, or not safely, train this learner."""


class Mendable(Declined):
    """A reason that one line of the user's would take away."""
