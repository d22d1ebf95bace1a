"""A path on any file system that Spark can reach."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import SparkSession

from sparktrain.spark.session.cluster import is_connect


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

    def matches(self) -> Iterator[SparkPath]:
        if self.exists():
            return iter([self])
        return (SparkPath(self.spark, each.getPath().toString()) for each in self._system.globStatus(self._path) or ())

    def move_to(self, other: SparkPath) -> None:
        if not self._system.rename(self._path, other._path):
            raise OSError(f"{self} cannot be moved to {other}. Check the folder's permissions.")

    def delete(self) -> None:
        self._system.delete(self._path, True)


def files_at(spark: SparkSession, pattern: str) -> list[str] | None:
    """The files in a folder or a glob, as far as a DataFrame can tell; ``None`` if it is not there."""
    try:
        return spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(pattern).inputFiles()
    except (AnalysisException, IllegalArgumentException) as error:
        if "PATH_NOT_FOUND" not in str(error) and "/" in pattern:  # A server may take no relative path at all.
            raise
        return None


def escaped(path: str) -> str:
    """Spark's readers take a glob, so a name with brackets in it needs escapes."""
    return re.sub(r"[][{}*?]", r"\\\g<0>", path)


def pattern_of(spark: SparkSession, text: str) -> str | None:
    """What Spark's readers take for a path or a glob, if anything is there."""
    if is_connect(spark):
        return next((each for each in dict.fromkeys([escaped(text), text]) if files_at(spark, each) is not None), None)
    place = SparkPath(spark, text)
    return escaped(str(place)) if place.exists() else str(place) if next(place.matches(), None) else None
