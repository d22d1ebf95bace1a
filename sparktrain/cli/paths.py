"""A path on any file system that Spark can reach."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession


class SparkPath:
    def __init__(self, spark: Any, text: str) -> None:
        self.spark: SparkSession = spark
        path = spark._jvm.org.apache.hadoop.fs.Path(os.path.expanduser(text))
        system = path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
        self._path = system.makeQualified(path)
        # The local one would put a checksum file beside each file that it moves.
        self._system = system.getRawFileSystem() if system.getUri().getScheme() == "file" else system

    def __str__(self) -> str:
        return self._path.toString()

    def exists(self) -> bool:
        return self._system.exists(self._path)

    def is_folder(self) -> bool:
        return self._system.isDirectory(self._path)

    def names(self) -> list[str]:
        return [each.getPath().getName() for each in self._system.listStatus(self._path)]

    def beside(self, name: str) -> SparkPath:
        return SparkPath(self.spark, f"{self._path.getParent().toString().rstrip('/')}/{name}")

    def holds(self, other: SparkPath) -> bool:
        return f"{other}/".startswith(f"{self}/")

    def pattern(self) -> str:
        """Spark's readers take a glob, so a name with brackets in it needs escapes."""
        return re.sub(r"[][{}*?]", r"\\\g<0>", str(self)) if self.exists() else str(self)

    def matches(self) -> Iterator[SparkPath]:
        if self.exists():
            return iter([self])
        return (SparkPath(self.spark, each.getPath().toString()) for each in self._system.globStatus(self._path) or ())

    def move_to(self, other: SparkPath) -> None:
        if not self._system.rename(self._path, other._path):
            raise OSError(f"{self} cannot be moved to {other}. Check the folder's permissions.")

    def delete(self) -> None:
        self._system.delete(self._path, True)
