"""What every sparktrain task does on its executor, and how its failures read on the driver."""

from __future__ import annotations

import gc
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
from pyspark import TaskContext
from threadpoolctl import ThreadpoolController

from sparktrain.data.shards.scratch import Cipher, Spool
from sparktrain.errors import DataError, TrainingError
from sparktrain.models.base import Model
from sparktrain.spark import latency, preloading, shortages


def task_context() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def local_folder(choice: int = 0) -> Path:
    """Return one of this executor's own scratch folders, which Spark removes when the executor ends."""
    folders = local_folders()
    return folders[choice % len(folders)]


def local_folders() -> list[Path]:
    return [Path(folder) for folder in os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(",")]


def spooled(records: Iterable[bytes], cipher: Cipher) -> Iterator[bytes]:
    """Yield the records only once all have been made, keeping them on disk until then.

    A task that writes much while its input is unread can deadlock TCP.
    """
    folder = local_folder(task_context().partitionId())
    with shortages.writing_to(folder), Spool.within(folder, cipher) as spool:
        yield from map(spool.read, [spool.add(record) for record in records])


def task_gpu() -> int | None:
    """Return the index, as CUDA counts in this process, of the first GPU that Spark gave this task."""
    given = task_context().resources().get("gpu")
    if given is None or not given.addresses:
        return None
    address, visible = given.addresses[0], os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible.index(address) if address in visible else int(address)


@contextmanager
def task_threads(model: Model | None = None) -> Iterator[None]:
    """Give BLAS, and the model, as many threads as the task has CPUs."""
    latency.shorten()
    threads = max(1, int(task_context().cpus()))
    # Listing the loaded libraries can deadlock with a thread that is loading one.
    blas = _prepare_process("torch" in sys.modules and not preloading.is_running()).limit(
        limits=threads, user_api="blas"
    )
    with blas, nullcontext() if model is None else model.limit_threads(threads):
        yield


def preload(modules: Sequence[str]) -> None:
    """Have this process import those modules while it runs its next tasks."""
    _prepare_process(False)
    preloading.start(modules)


@cache
def _prepare_process(has_torch: bool) -> ThreadpoolController:
    """Tune the garbage collector and the allocator: once in a process, and once more after torch is imported."""
    # PySpark collects garbage after every task. Walking all the imported modules again costs 30 ms or more a round.
    gc.collect()
    gc.freeze()
    # Once glibc has freed a block this large, it reuses smaller ones and does not fault in new pages for each.
    np.empty(31 * 2**20, np.uint8)
    return ThreadpoolController()


@contextmanager
def readable_errors() -> Iterator[None]:
    """Raise a Python error from an executor with its own message first, and without the Java stack around it."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("py4j", "pyspark")):
            raise
        found = re.search(
            r"Traceback \(most recent call last\):\n.*?(?=\n\s+at \w+\.|\nJVM stacktrace|\Z)", str(error), re.S
        )
        if found is None:
            if shortage := shortages.in_the_jvm(str(error)):
                raise TrainingError(shortage) from error
            raise
        trace = found.group().rstrip()
        message = re.findall(r"^[\w.]+(?::.*)?$", trace, re.M) or [trace.splitlines()[-1]]
        kind, _, cause = message[-1].partition(": ")
        for own in (DataError, shortages.FullDiskError):
            if kind == f"{own.__module__}.{own.__name__}":
                raise own(cause) from None
        raise TrainingError(f"Python code failed on an executor with {message[-1]}\n\n{trace}") from None
