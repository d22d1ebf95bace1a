"""The errors that sparktrain raises besides the built-in ones."""

from typing import Any


class DataError(ValueError):
    """The data cannot be used as it is. The message names the column, the cause and the remedy."""


class TrainingError(RuntimeError):
    """A fit could not go on: code failed on the workers, or a round gave values that are not finite."""


class DivergenceError(TrainingError):
    """A round gave NaN or infinity, and was not committed. ``last_good`` is the fitted model of the round before."""

    last_good: Any = None
