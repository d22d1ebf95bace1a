"""The command's Spark session."""

from __future__ import annotations

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from sparktrain.spark.session.cluster import is_connect

_FOR_READING = {
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",  # Spark 3 raises where a date does not fit a pattern.
    "spark.sql.legacy.javaCharsets": "true",  # Spark 4 otherwise knows only a few encodings.
    # Under a filter on whole rows, the optimizer's work would double with each column that is renamed.
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.files.minPartitionNum": "16",  # So that a resumed job gives the same model on any cores.
}
_EMBEDDED = {
    "spark.driver.memory": "4g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


@contextmanager
def spark_session(args: Namespace) -> Iterator[SparkSession]:
    """A session that is already running is borrowed. Under spark-submit, the master and the logging are its own."""
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):  # They print each Java stack as JSON.
        logging.getLogger(name).disabled = not args.debug
    with ExitStack() as cleanup:
        if (session := SparkSession.getActiveSession()) is None:
            cleanup.callback((session := _started(args)).stop)
        if is_connect(session):
            raise ValueError("The command line needs a classic Spark session. Unset SPARK_REMOTE, or use Python.")
        for name, value in _FOR_READING.items():
            if session.conf.get(name, None) is None:
                session.conf.set(name, value)
                cleanup.callback(session.conf.unset, name)
        yield session


def _started(args: Namespace) -> SparkSession:
    settings = {"spark.app.name": f"sparktrain {args.command}"}
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        settings |= {**_EMBEDDED, "spark.master": "local[*]", "spark.log.level": "WARN" if args.debug else "OFF"}
        if (args.master or "local").startswith("local"):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    settings |= dict(args.conf) | ({"spark.master": args.master} if args.master else {})
    try:
        return SparkSession.builder.config(map=dict(settings)).getOrCreate()
    except PySparkRuntimeError as error:
        if "JAVA_GATEWAY_EXITED" not in str(error):
            raise
        raise OSError(
            "Spark did not start. It needs Java 17 or 21, and a --master such as spark://host:7077."
        ) from None
