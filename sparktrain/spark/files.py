"""Folders on any file system that Spark can reach, with the session's own credentials."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from sparktrain.spark.cluster import is_connect
from sparktrain.spark.table_folder import TableFolder
from sparktrain.training.saving import DamagedError, Folder, read_local


def spark_folder(uri: str) -> Folder:
    try:
        session = SparkSession.active()
    except Exception:
        raise RuntimeError(
            f"{uri} is reached through Spark, but no session is active. Start one, or use a local path."
        ) from None
    return session_folder(session, uri)


def session_folder(session: Any, uri: str) -> Folder:
    """A path without a scheme is on Spark's default file system."""
    return TableFolder(session, uri) if is_connect(session) else HadoopFolder(session.sparkContext, uri)


class HadoopFolder:
    def __init__(self, context: Any, uri: str) -> None:
        self._path = context._jvm.org.apache.hadoop.fs.Path
        self._folder = self._path(uri)
        self._system = self._folder.getFileSystem(context._jsc.hadoopConfiguration())

    def names(self) -> list[str]:
        if not self._system.exists(self._folder):
            return []
        return [status.getPath().getName() for status in self._system.listStatus(self._folder)]

    # The bytes go by way of a local file, because Py4J would send them as text.
    def read(self, name: str) -> bytes:
        from py4j.protocol import Py4JJavaError

        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "file")
            try:
                self._system.copyToLocalFile(False, self._path(self._folder, name), self._path(f"file:{local}"), True)
            except Py4JJavaError as error:
                if not error.java_exception.getClass().getName().endswith(("ChecksumException", "MissingException")):
                    raise
                raise DamagedError(f"{self._folder}/{name} is damaged: {error.java_exception.getMessage()}") from None
            return read_local(local)

    def write(self, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "file")
            local.write_bytes(data)
            self._system.copyFromLocalFile(False, True, self._path(f"file:{local}"), self._path(self._folder, name))

    def delete(self, name: str) -> None:
        self._system.delete(self._path(self._folder, name), True)
