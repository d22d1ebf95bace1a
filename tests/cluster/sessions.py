"""Sessions for this folder's modules, which share one JVM."""

from contextlib import contextmanager

from pyspark import SparkContext
from support import start_spark


@contextmanager
def own_session(url, **settings):
    """It stops even if its fixture fails. Spark would hand it to the next module, and ignore that one's settings."""
    running = SparkContext._active_spark_context
    assert running is None, f"A session on {running.master} is still running, so none can start on {url}."
    session = start_spark(url, **settings)
    try:
        yield session
    finally:
        session.stop()
