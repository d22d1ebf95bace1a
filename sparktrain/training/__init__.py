"""The round loop, the worker, their result and the fitted model. None of it needs Spark."""
