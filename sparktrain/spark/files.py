"""Folders on any file system that Spark can reach, with the session's own credentials."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark import SparkContext

from sparktrain.training.saving import DamagedError


class HadoopFolder:
    def __init__(self, uri: str) -> None:
        context: Any = SparkContext._active_spark_context
        if context is None:
            raise RuntimeError(
                f"{uri} is reached through Spark, but no session is active. Start one, or use a local path."
            )
        self._path = context._jvm.org.apache.hadoop.fs.Path
        self._folder = self._path(uri)
        self._system = self._folder.getFileSystem(context._jsc.hadoopConfiguration())

    def names(self) -> list[str]:
        if not self._system.exists(self._folder):
            return []
        return [status.getPath().getName() for status in self._system.listStatus(self._folder)]

    # The bytes go by way of a local file, because Py4J would send them as text.
    def read(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "file")
            try:
                self._system.copyToLocalFile(False, self._path(self._folder, name), self._path(f"file:{local}"), True)
            except Py4JJavaError as error:
                if not error.java_exception.getClass().getName().endswith(("ChecksumException", "MissingException")):
                    raise
                raise DamagedError(f"{self._folder}/{name} is damaged: {error.java_exception.getMessage()}") from None
            return local.read_bytes()

    def write(self, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "file")
            local.write_bytes(data)
            self._system.copyFromLocalFile(False, True, self._path(f"file:{local}"), self._path(self._folder, name))

    def delete(self, name: str) -> None:
        self._system.delete(self._path(self._folder, name), True)
