"""The errors that sparktrain raises besides the built-in ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class DataError(ValueError):
    """The data cannot be used as it is. The message names the column, the cause and the remedy."""


class TrainingError(RuntimeError):
    """A fit could not go on: code failed on the workers, or a round gave values that are not finite."""


class DivergenceError(TrainingError):
    """A round gave NaN or infinity, and was not committed. ``last_good`` is the fitted model of the round before."""

    last_good: Any = None


@contextmanager
def pyspark_needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "pyspark":
            raise
        message = "Training needs pyspark. Run under spark-submit, or install it: pip install 'pyspark>=3.5'."
        raise ModuleNotFoundError(message, name="pyspark") from None


@contextmanager
def extra_needed(module: str, user: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        message = f"{user} needs {error.name}. Install it: pip install {error.name}."
        raise ModuleNotFoundError(message, name=error.name) from None
