"""A folder of checkpoints. Each is a saved model with one more part, which holds the rest that a fit needs to go on."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.training import saving
from sparktrain.training.journal import Journal
from sparktrain.training.options import FitOptions
from sparktrain.version import VERSION

logger = logging.getLogger("sparktrain")
CHECKPOINT_VERSION = 1
_NAME = re.compile(r"round-(\d{8,})")
_TRAINING_FOR_EACH_WRITE = 20  # "auto" spends at most a twentieth of the time on checkpoints.
_SECONDS_INSIDE_AN_EPOCH = 60


class Checkpoint(NamedTuple):
    path: str
    parts: dict[str, Any]
    notes: dict[str, Any]


class Checkpoints:
    """Without a path, it does nothing. ``latest`` is the one to resume from, if any."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        options: FitOptions,
        journal: Journal,
        contents: Callable[[], tuple[dict[str, Any], dict[str, Any]]],
        *,
        resume: bool,
    ) -> None:
        if checks.flag("resume", resume) and path is None:
            raise ValueError("resume=True needs checkpoint_dir, the folder that the earlier fit was given.")
        self._every: int | timedelta | Auto = options.checkpoint_every
        self._keep, self._journal, self._contents = options.keep_checkpoints, journal, contents
        self._written_at, self._write_seconds = time.monotonic(), 0.0
        self._damaged: set[str] = set()
        self.latest: Checkpoint | None = None
        self.path = None if path is None else _checked_path(path)
        if self.path is not None:
            self._open(self.path, resume)

    def _open(self, path: str, resume: bool) -> None:
        try:
            self._folder = saving.open_folder(path)
            names = self._names()
            self._folder.write("writable", b"")
            self._folder.delete("writable")
        except Exception as error:
            cause = str(getattr(error, "java_exception", error)).rstrip(".")
            raise OSError(f"checkpoint_dir {path} cannot be written: {cause}. Choose another folder.") from None
        if names and not resume:
            raise FileExistsError(
                f"checkpoint_dir {path} holds checkpoints of an earlier fit. Pass resume=True to go on with it, "
                "or choose an empty folder."
            )
        for name in reversed(names):
            try:
                self.latest = _read(f"{path}/{name}")
                return
            except (saving.DamagedError, FileNotFoundError, NotADirectoryError) as error:
                logger.warning("The checkpoint %s is passed over. %s", name, str(error).split(". ")[0])
                self._damaged.add(name)
        if names:
            logger.warning("No checkpoint in %s is whole, so the fit starts afresh.", path)

    def _names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self._folder.names()))

    def rounds_until_due(self, most: int) -> int:
        if self.path is None or not isinstance(self._every, int):
            return most
        return min(most, self._every - len(self._journal.rounds) % self._every)

    def offer(self, *, is_last: bool, ends_epoch: bool) -> None:
        """Write a checkpoint if one is due. Trouble with the storage must not end a fit that is going well."""
        if self.path is None or not (is_last or self._is_due(ends_epoch)):
            return
        started, round = time.monotonic(), len(self._journal.rounds)
        with self._journal.stats.timed("checkpoint", round):
            parts, notes = self._contents()
            files = saving.files_of(parts, {**notes, "checkpoint_version": CHECKPOINT_VERSION})
            try:
                self._write(f"round-{round:08}", files)
            except Exception as error:
                cause = getattr(error, "java_exception", error)
                logger.warning("The fit goes on without a checkpoint of round %d in %s: %s", round, self.path, cause)
        self._written_at = time.monotonic()
        self._write_seconds = self._written_at - started

    def _is_due(self, ends_epoch: bool) -> bool:
        waited = time.monotonic() - self._written_at
        if isinstance(self._every, int):
            return len(self._journal.rounds) % self._every == 0
        if isinstance(self._every, timedelta):
            return waited >= self._every.total_seconds()
        is_cheap = waited >= _TRAINING_FOR_EACH_WRITE * self._write_seconds
        return is_cheap and (ends_epoch or waited >= _SECONDS_INSIDE_AN_EPOCH)

    def _write(self, name: str, files: dict[str, bytes]) -> None:
        if name in self._names():
            self._folder.delete(name)
        self._damaged.add(name)
        folder = saving.open_folder(f"{self.path}/{name}")
        for file, data in files.items():
            folder.write(file, data)
        self._damaged.remove(name)
        names = self._names()
        kept = [each for each in names if each not in self._damaged][-self._keep :]
        for each in set(names) - set(kept):
            self._folder.delete(each)


def _checked_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"checkpoint_dir must be a folder's path or URI, but it is {path!r:.80}.")
    return str(os.fspath(path)).rstrip("/") or "/"


def _read(path: str) -> Checkpoint:
    parts, notes = saving.read(path)
    if (version := notes.pop("checkpoint_version", None)) != CHECKPOINT_VERSION:
        raise ValueError(
            f"{path} has checkpoint version {version}, but sparktrain {VERSION} reads version {CHECKPOINT_VERSION}. "
            "Resume with the sparktrain that wrote it, or a later one."
        )
    return Checkpoint(path, parts, notes)
