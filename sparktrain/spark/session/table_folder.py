"""A folder that is reached with DataFrame reads and writes alone. Each file in it is a small Parquet table."""

from __future__ import annotations

from urllib.parse import unquote

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparktrain.spark.session.value_rows import PIECE_BYTES
from sparktrain.storage.folders import DamagedError

_SCHEMA = "piece int, record binary"


class TableFolder:
    """It reads ordinary files too. It cannot delete a folder, so it leaves an empty one, which it does not list."""

    def __init__(self, session: SparkSession, path: str) -> None:
        self._session, self.path = session, path.rstrip("/")

    def _files(self, path: str) -> DataFrame:
        return self._session.read.format("binaryFile").option("recursiveFileLookup", "true").load(path)

    def _paths(self, path: str) -> list[str]:
        try:
            return [unquote(row.path) for row in self._files(path).where("length > 0").select("path").collect()]
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return []

    def exists(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        own = self.path.rpartition(":")[2].lstrip("./").partition("/")[2] or self.path.rpartition("/")[2]
        return sorted({path.rpartition(f"/{own}/")[2].partition("/")[0] for path in self._paths(self.path)})

    def read(self, name: str) -> bytes:
        path = f"{self.path}/{name}"
        if any(each.endswith(f"/{name}") for each in self._paths(path)):
            starts = F.explode(F.sequence(F.lit(0), F.col("length"), F.lit(PIECE_BYTES))).alias("piece")
            pieces = self._files(path).select(starts, "content")
            table = pieces.select("piece", F.expr(f"substring(content, int(piece) + 1, {PIECE_BYTES})"))
        else:
            table = self._session.read.schema(_SCHEMA).parquet(path)
        try:
            return b"".join(record for _, record in sorted(table.collect()))
        except PySparkException as error:
            raise DamagedError(f"{path} is damaged: {str(error).splitlines()[0]}") from None

    def write(self, name: str, data: bytes) -> None:
        rows = list(enumerate(data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)))
        table = self._session.createDataFrame(rows, _SCHEMA).coalesce(1)
        table.write.mode("overwrite").parquet(f"{self.path}/{name}")

    def delete(self, name: str = "") -> None:
        nothing = self._session.range(0, numPartitions=1).select(F.lit("").alias("value"), "id")
        nothing.write.mode("overwrite").option("partitionOverwriteMode", "static").partitionBy("id").text(
            f"{self.path}/{name}"
        )
