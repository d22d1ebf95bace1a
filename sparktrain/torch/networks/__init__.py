"""A module as a worker runs it: its weights, its minibatches, and its loss and gradient."""
