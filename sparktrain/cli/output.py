"""Writes predictions beside their place, and moves them there once they are whole."""

from __future__ import annotations

import csv
import gzip
import os
import re
import tempfile
import uuid
from abc import ABC, abstractmethod
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, StringType, StructField

from sparktrain.cli.paths import SparkPath, escaped, files_at, pattern_of
from sparktrain.cli.readers import cells
from sparktrain.cli.readers.sources import ENDINGS
from sparktrain.spark import tasks
from sparktrain.spark.frames import column
from sparktrain.spark.session.cluster import is_connect
from sparktrain.spreadsheet import FORMULA_STARTS, as_text
from sparktrain.storage.folders import is_uri

_WRITTEN_BY_SPARK = re.compile(r"part-|[_.].*crc$|_SUCCESS")
# A DataFrame lists no name that starts with "_" or ".", but it tells whether a glob matches one. These match whatever
# is in a subfolder, and every such name but _SUCCESS and the checksums.
_UNLISTED = (
    "*/*",
    "{.*[^c],.*[^r]c,.*[^c]rc}",
    "{" + ",".join(f"_{'SUCCESS'[:i]}[^{c}]*" for i, c in enumerate("SUCCESS")) + "}",
)


def output_for(spark: SparkSession, args: Namespace) -> Output:
    return (_ConnectOutput if is_connect(spark) else _HadoopOutput)(spark, args)


class Output(ABC):
    """A path with a known ending becomes one file, and any other a folder of parts."""

    def __init__(self, spark: SparkSession, args: Namespace) -> None:
        self._spark, self._shown, name = spark, args.out, args.out.lower()
        self._ending, self._is_gzip = name.removesuffix(".gz").rpartition(".")[2], name.endswith(".gz")
        self.format, self._is_file = args.out_format or ENDINGS.get(self._ending, "parquet"), self._ending in ENDINGS
        if self._ending in ("xls", "xlsx", "txt") and not args.out_format:
            raise ValueError(f"--out cannot be a .{self._ending} file. End it in .csv, .tsv, .jsonl or .parquet.")
        if (names := self._present()) is None:
            return
        if not args.overwrite:
            raise FileExistsError(f"--out {args.out} already exists. Pass --overwrite, or choose another path.")
        if self._overlaps(args.data) or self._overlaps(args.saved):
            raise ValueError(f"--out {args.out} would replace this command's own input. Choose another path.")
        if not all(map(_WRITTEN_BY_SPARK.match, names)):
            raise FileExistsError(f"--out {args.out} is a folder with other files in it. Choose another path.")

    @abstractmethod
    def _present(self) -> list[str] | None:
        """The names in the folder that is there, none for a file, and ``None`` if there is neither."""

    @abstractmethod
    def _overlaps(self, path: str) -> bool: ...

    @abstractmethod
    def _write(self, frame: DataFrame, options: dict[str, str]) -> None: ...

    def write(self, frame: DataFrame) -> None:
        options = {"compression": "gzip"} if self._is_gzip else {}
        if self.format == "csv":
            frame = frame.select(list(map(_for_spreadsheet, frame.schema)))
            options |= {"header": "true", "escape": '"', "sep": "\t" if self._ending == "tsv" else ","}
            options |= {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
        if self.format == "json":
            options["ignoreNullFields"] = "false"
        with tasks.readable_errors():
            self._write(frame, options)


class _HadoopOutput(Output):
    @cached_property
    def _path(self) -> SparkPath:
        return SparkPath(self._spark, self._shown)

    def _present(self) -> list[str] | None:
        return None if not self._path.exists() else self._path.names() if self._path.is_folder() else []

    def _overlaps(self, path: str) -> bool:
        return any(self._path.holds(each) or each.holds(self._path) for each in SparkPath(self._spark, path).matches())

    def _write(self, frame: DataFrame, options: dict[str, str]) -> None:
        staging = self._path.beside(f".sparktrain-{uuid.uuid4().hex}")
        new, is_file = SparkPath(self._spark, f"{staging}/new"), self._is_file
        try:
            (frame.coalesce(1) if is_file else frame).write.format(self.format).options(**options).save(str(new))
            parts = [name for name in new.names() if name.startswith("part-")]
            if not parts:
                raise OSError(f"The executors do not share {self._shown} with the driver. Use a shared file system.")
            if self._path.exists():
                self._path.move_to(new.beside("old"))
            try:
                (SparkPath(new.spark, f"{new}/{parts[0]}") if is_file else new).move_to(self._path)
            except BaseException:
                if new.beside("old").exists():
                    new.beside("old").move_to(self._path)
                raise
        finally:
            staging.delete()


class _ConnectOutput(Output):
    """A client cannot move the server's files. So a folder is written in its place, and one file on this machine."""

    @cached_property
    def _local(self) -> Path:
        return Path(self._shown).expanduser().absolute()

    @cached_property
    def _files(self) -> list[str] | None:
        return files_at(self._spark, escaped(self._shown))

    def _present(self) -> list[str] | None:
        if not self._is_file:
            if self._files is None:
                return None
            listed = files_at(self._spark, f"{escaped(self._shown)}/*") or []
            unlisted = [
                each for each in _UNLISTED if files_at(self._spark, f"{escaped(self._shown)}/{each}") is not None
            ]
            return [*(each.rpartition("/")[2] for each in listed), *unlisted]
        if is_uri(self._shown):
            raise ValueError(
                f"Over Connect, one file is written on this machine, but --out is {self._shown}. Name a folder."
            )
        return os.listdir(self._local) if self._local.is_dir() else [] if self._local.exists() else None

    def _overlaps(self, path: str) -> bool:
        theirs = (files_at(self._spark, pattern) if (pattern := pattern_of(self._spark, path)) else None) or []
        if not self._is_file:
            return bool(set(self._files or ()) & set(theirs))
        # The server may share this machine's disk.
        places = [path, *(unquote(urlparse(each).path) for each in theirs if each.startswith("file:"))]
        mine, others = self._local.resolve(), [Path(each).expanduser().resolve() for each in places]
        return any(mine.is_relative_to(each) or each.is_relative_to(mine) for each in others)

    def _write(self, frame: DataFrame, options: dict[str, str]) -> None:
        if not self._is_file:
            frame.write.format(self.format).options(**options).mode("overwrite").save(self._shown)
            return
        self._local.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".sparktrain-", dir=self._local.parent) as staging:
            if self.format == "parquet":
                pq.write_table(frame.toArrow(), new := Path(staging, "new"))
            else:
                with (gzip.open if self._is_gzip else open)(
                    new := Path(staging, "new"), "wt", encoding="utf-8", newline=""
                ) as file:
                    if self.format == "csv":
                        csv.writer(file, delimiter=options["sep"], lineterminator="\n").writerow(frame.columns)
                    lines = (F.to_csv if self.format == "csv" else F.to_json)(F.struct("*"), options)
                    file.writelines(f"{line}\n" for (line,) in frame.select(lines).toLocalIterator())
            if self._local.is_dir():
                self._local.rename(Path(staging, "old"))
            new.replace(self._local)


def _for_spreadsheet(field: StructField) -> Column:
    value = column(field.name)
    if isinstance(field.dataType, StringType):
        is_formula = F.substring(value, 1, 1).isin(*FORMULA_STARTS) & ~cells.is_number(value)
        value = F.when(is_formula, F.concat(F.lit("'"), value)).otherwise(value)
    elif not isinstance(field.dataType, AtomicType):
        value = value.cast("string")
    return value.alias(str(as_text(field.name)))
