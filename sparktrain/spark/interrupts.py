"""Ctrl-C cancels a fit's own jobs, and no others."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyspark import SparkContext


def tag_of(run_id: str) -> str:
    return f"sparktrain-{run_id}"


@contextmanager
def own_jobs(context: SparkContext, run_id: str) -> Iterator[None]:
    """Tag the jobs that this thread starts, and cancel them on an interrupt. PySpark would cancel every job."""
    with ExitStack() as restore:
        handler = signal.getsignal(signal.SIGINT)
        is_pysparks = getattr(handler, "__module__", "").startswith("pyspark")
        if is_pysparks and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            restore.callback(signal.signal, signal.SIGINT, handler)
        context.addJobTag(tag_of(run_id))
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            with suppress(Exception):  # The session may be gone.
                context.cancelJobsWithTag(tag_of(run_id))
            raise
        finally:
            with suppress(Exception):
                context.removeJobTag(tag_of(run_id))
