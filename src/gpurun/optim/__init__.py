"""Updates the weights: the optimizers, their schedules, and the Learner that holds them."""
