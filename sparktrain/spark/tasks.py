"""What every sparktrain task does on its executor, and how its failures read on the driver."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from py4j.protocol import Py4JJavaError
from pyspark import TaskContext
from pyspark.errors import PythonException
from threadpoolctl import ThreadpoolController

from sparktrain.errors import TrainingError


def task_context() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def local_folder(choice: int = 0) -> Path:
    """One of this executor's own scratch folders, which Spark removes when the executor ends."""
    folders = local_folders()
    return folders[choice % len(folders)]


def local_folders() -> list[Path]:
    return [Path(folder) for folder in os.environ["SPARK_LOCAL_DIRS"].split(",")]


@contextmanager
def task_threads() -> Iterator[None]:
    """Give BLAS as many threads as the task has CPUs."""
    with _prepare_process().limit(limits=max(1, int(task_context().cpus()))):
        yield


@cache
def _prepare_process() -> ThreadpoolController:
    # PySpark collects garbage after every task. Walking all the imported modules again costs 30 ms or more a round.
    gc.collect()
    gc.freeze()
    return ThreadpoolController()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a Python error from an executor with its own message first, and without the Java stack around it."""
    try:
        yield
    except (Py4JJavaError, PythonException) as error:
        found = re.search(
            r"Traceback \(most recent call last\):\n.*?(?=\n\s+at \w+\.|\nJVM stacktrace|\Z)", str(error), re.S
        )
        if found is None:
            raise
        trace = found.group().rstrip()
        message = re.findall(r"^[\w.]+(?::.*)?$", trace, re.M) or [trace.splitlines()[-1]]
        raise TrainingError(f"Python code failed on an executor with {message[-1]}\n\n{trace}") from None
