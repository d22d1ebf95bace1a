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
def needing(module: str, user: str) -> Iterator[None]:
    """Around imports of an optional library, so that its absence says what needs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        other = "Run under spark-submit, or install" if module == "pyspark" else "Install"
        raise ModuleNotFoundError(f"{user} needs {module}. {other} it: pip install {module}.", name=module) from None
