"""Writes predictions beside their place, and moves them there once they are whole."""

from __future__ import annotations

import re
import uuid
from argparse import Namespace

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, StringType, StructField

from sparktrain.cli.paths import SparkPath
from sparktrain.cli.readers import cells
from sparktrain.cli.readers.sources import ENDINGS
from sparktrain.spark import tasks
from sparktrain.spark.frames import column
from sparktrain.spreadsheet import FORMULA_STARTS, as_text


class Output:
    """A path with a known ending becomes one file, and any other a folder of parts."""

    def __init__(self, spark: SparkSession, args: Namespace) -> None:
        self._path, self._shown, name = SparkPath(spark, args.out), args.out, args.out.lower()
        self._ending, self._is_gzip = name.removesuffix(".gz").rpartition(".")[2], name.endswith(".gz")
        self.format = args.out_format or ENDINGS.get(self._ending, "parquet")
        if self._ending in ("xls", "xlsx", "txt") and not args.out_format:
            raise ValueError(f"--out cannot be a .{self._ending} file. End it in .csv, .tsv, .jsonl or .parquet.")
        if not self._path.exists():
            return
        if not args.overwrite:
            raise FileExistsError(f"--out {args.out} already exists. Pass --overwrite, or choose another path.")
        inputs = [each for text in (args.data, args.saved) for each in SparkPath(spark, text).matches()]
        if any(self._path.holds(each) or each.holds(self._path) for each in inputs):
            raise ValueError(f"--out {args.out} would replace this command's own input. Choose another path.")
        if self._path.is_folder() and not all(
            re.match(r"part-|[_.].*crc$|_SUCCESS", each) for each in self._path.names()
        ):
            raise FileExistsError(f"--out {args.out} is a folder with other files in it. Choose another path.")

    def write(self, frame: DataFrame) -> None:
        staging = self._path.beside(f".sparktrain-{uuid.uuid4().hex}")
        new, is_file = SparkPath(self._path.spark, f"{staging}/new"), self._ending in ENDINGS
        options = {"compression": "gzip"} if self._is_gzip else {}
        if self.format == "csv":
            frame = frame.select(list(map(_for_spreadsheet, frame.schema)))
            options |= {"header": "true", "escape": '"', "sep": "\t" if self._ending == "tsv" else ","}
            options |= {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
        if self.format == "json":
            options["ignoreNullFields"] = "false"
        try:
            with tasks.readable_errors():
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


def _for_spreadsheet(field: StructField) -> Column:
    value = column(field.name)
    if isinstance(field.dataType, StringType):
        is_formula = F.substring(value, 1, 1).isin(*FORMULA_STARTS) & ~cells.is_number(value)
        value = F.when(is_formula, F.concat(F.lit("'"), value)).otherwise(value)
    elif not isinstance(field.dataType, AtomicType):
        value = value.cast("string")
    return value.alias(str(as_text(field.name)))
