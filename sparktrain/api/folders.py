"""The folder behind a path or a URI."""

from __future__ import annotations

import os

from sparktrain.storage.folders import Folder, LocalFolder, is_uri


def open_folder(path: str | os.PathLike[str]) -> Folder:
    if not is_uri(text := os.fspath(path)):
        return LocalFolder(text)
    from sparktrain.spark.session.files import spark_folder  # A local path needs no pyspark.

    return spark_folder(text)
