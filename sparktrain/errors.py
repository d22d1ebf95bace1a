"""The errors that sparktrain raises besides the built-in ones, and messages that name options."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class DataError(ValueError):
    """The data cannot be used as it is. The message names the column, the cause and the remedy."""


class TrainingError(RuntimeError):
    """A fit could not go on: code failed on the workers, or a round gave values that are not finite."""


class DivergenceError(TrainingError):
    """A round gave NaN or infinity, and was not committed. ``last_good`` is the fitted model of the round before."""

    last_good: Any = None


class Advice(NamedTuple):
    """Words that differ between Python and the command line."""

    python: str
    flags: str


def option(name: str, value: bool | str | list[str] | None = None) -> Advice:
    """An option that has a flag of the same name: alone, switched on, set to a choice, or given columns."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, list):
        return Advice(f"{name}={value}", f"{flag} {','.join(map(repr, value))}")
    if isinstance(value, str):
        return Advice(f'{name}="{value}"', f"{flag} {value}")
    return Advice(f"{name}={value or ''}", flag)


class Message(str):
    """The text of an error or a warning of any class. It reads the Python way, and keeps its parts for ``in_flags``.

    Put one inside another as a part. An f-string keeps only its text.
    """

    parts: tuple[str | Advice, ...]

    def __new__(cls, *parts: str | Advice) -> Message:
        message = super().__new__(cls, "".join(part.python if isinstance(part, Advice) else part for part in parts))
        message.parts = parts
        return message


def in_flags(said: BaseException | str | Advice) -> str:
    """The text as the command line shows it."""
    if isinstance(said, BaseException) and said.args and isinstance(said.args[0], Message):
        said = said.args[0]
    if isinstance(said, Message):
        return "".join(map(in_flags, said.parts))
    return said.flags if isinstance(said, Advice) else str(said)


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
