"""The errors that sparktrain raises besides the built-in ones."""


class DataError(ValueError):
    """The data cannot be used as it is. The message names the column, the cause and the remedy."""


class TrainingError(RuntimeError):
    """A fit could not go on: code failed on the workers, or a round gave values that are not finite."""
