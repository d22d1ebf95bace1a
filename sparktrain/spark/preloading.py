"""Imports a model's libraries on a thread of each Python worker, while that worker reads the rows."""

from __future__ import annotations

import importlib
import importlib.util
import threading
from collections.abc import Sequence
from contextlib import suppress

_threads: list[threading.Thread] = []


def start(modules: Sequence[str]) -> None:
    """Begin to import the modules. One that is not installed raises at once, and any other failure at its first use."""
    for name in dict.fromkeys(name.partition(".")[0] for name in modules):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def load() -> None:
        for name in modules:
            with suppress(Exception):
                importlib.import_module(name)

    _threads.append(threading.Thread(target=load, daemon=True))
    _threads[-1].start()


def is_running() -> bool:
    return any(thread.is_alive() for thread in _threads)


def finish() -> None:
    """Wait for the imports. Do so before unpickling the user's code, as two threads may break a library's import."""
    while _threads:
        _threads.pop().join()
